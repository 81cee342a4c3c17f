"""A case's facts against its snapshot: one JSON file for each case, through syrupy."""

import difflib
import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any

from syrupy.assertion import SnapshotAssertion
from syrupy.data import SnapshotCollections
from syrupy.extensions.single_file import SingleFileSnapshotExtension, WriteMode

from conformance.findings import Finding
from conformance.plan.cases import Case
from conformance.ports.built_in import LIBRARY_PORT

_DIFF_LINES = 30


def snapshot_path(folder: Path, case: Case, model_as_typed: str | None) -> Path:
    """Users keep these files, so the names must never change.

    A name holds the port and the model as typed. A file that has another spelling of them serves too.
    """
    ports = dict.fromkeys((case.port.as_typed, *case.port.spellings))
    first, *others = (
        _path_for(folder, case, port, model) for port in ports for model in _model_spellings(model_as_typed)
    )
    return next((path for path in (first, *others) if path.exists()), first) if others else first


def _model_spellings(typed: str | None) -> list[str | None]:
    if typed is None:
        return [None]
    plain = os.path.normpath(typed)
    folder = "." if plain == "config.json" else plain.removesuffix("/config.json")
    places = [folder, f"{folder}/", os.path.normpath(f"{folder}/config.json")]
    return [typed, *places, *(f"./{place}" for place in places)]


def _path_for(folder: Path, case: Case, port: str, model_as_typed: str | None) -> Path:
    subject = case.subject
    parts = [subject.variant.name, str(case.mesh)]
    unusual = {
        "port": port if port != LIBRARY_PORT else None,
        "recipe": case.port.recipe and Path(case.port.recipe).name,
        "shrunk" if subject.family.shrinkage else "model": model_as_typed,
        "config": ",".join(f"{key}={value}" for key, value in subject.overrides),
        "dtype": subject.dtype if subject.dtype != "float64" else None,
        "rules": case.rules if case.check == "layout" and case.rules != LIBRARY_PORT else None,
        "seed": subject.seed,
    }
    parts += [f"{name}={_file_safe(str(value))}" for name, value in unusual.items() if value]
    return folder / subject.family.name / case.check / f"{'-'.join(parts)}.json"


def compare_snapshot(snapshot: SnapshotAssertion, path: Path, facts: Any) -> Finding | None:
    text = json.dumps(facts, indent=1) + "\n"
    assertion = snapshot.use_extension(_stored_at(path))
    if assertion == text:
        return None
    result = assertion.executions[0]
    if result.exception:
        message = f"the snapshot {path} can't be read or written: {result.exception}"
    elif result.recalled_data is None:
        message = f"there is no snapshot {path}; --snapshot-update writes it"
    else:
        diff = difflib.unified_diff(
            str(result.recalled_data).splitlines(), text.splitlines(), n=0, lineterm=""
        )
        changes = [line for line in list(diff)[2:] if not line.startswith("@@")]
        headline = (
            f"the facts (+) differ from the snapshot (-) {path}; if that is meant, use --snapshot-update"
        )
        message = "\n".join([headline, *changes[:_DIFF_LINES]])
    return Finding("snapshot", str(path), (), message)


def _file_safe(text: str) -> str:
    """Readable, and with a hash wherever dropping or folding characters could make two names one."""
    readable = re.sub(r"[^a-z0-9_.]+", "_", text.lower())[-40:]
    return (
        text
        if readable == text
        else f"{readable}.{hashlib.sha256(text.encode(errors='surrogateescape')).hexdigest()[:8]}"
    )


def _each_once(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A merge may leave two values for a key, and only the last would be compared."""
    if len(mapping := dict(pairs)) < len(pairs):
        raise ValueError("a key is repeated")
    return mapping


def _stored_at(path: Path) -> type[SingleFileSnapshotExtension]:
    class CaseSnapshot(SingleFileSnapshotExtension):
        file_extension = "json"
        _write_mode = WriteMode.TEXT

        @classmethod
        def get_location(cls, **_: Any) -> str:
            return str(path)

        @classmethod
        def matches_test_location(cls, **_: Any) -> bool:
            return True

        def discover_snapshots(self, **_: Any) -> SnapshotCollections:
            """None: syrupy would take the snapshots of cases not asked for as unused, and delete them."""
            return SnapshotCollections()

        def read_snapshot_data_from_location(self, **_: Any) -> str | None:
            return path.read_text("utf-8-sig") if path.exists() else None

        def matches(self, *, serialized_data: Any, snapshot_data: Any) -> bool:
            """As data, since formatters and editors rewrite the JSON files of a repository."""
            try:
                return json.loads(serialized_data) == json.loads(snapshot_data, object_pairs_hook=_each_once)
            except ValueError:
                return False

    return CaseSnapshot
