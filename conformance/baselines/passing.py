"""The stored list of the cases that have passed. Users keep these files, so the format only grows."""

import fcntl
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from conformance.baselines.list_files import Line, read_lines
from conformance.baselines.spellings import ID, Speller
from conformance.checks import CHECKS
from conformance.plan.meshes import parse_mesh
from conformance.ports.built_in import GENERATED_PORT, LIBRARY_PORT, TRANSFORMERS_PORT
from conformance.report.files import replace_text
from conformance.text import find_name

_HEADER = "# Cases that have passed, and so may not be refused or skipped. --hp-passing-update adds to them."
_PORT = re.compile(
    rf"{LIBRARY_PORT}|{GENERATED_PORT}|{TRANSFORMERS_PORT}|(?:[\w.-]+|[^:]*\.py|\S+\.py):[\w.]+"
)
_COMMENT_AFTER_A_PORT = re.compile(r"(.*?\.py:[\w.]+)\s*(#.*)?")


@dataclass(frozen=True)
class PassingList:
    """`ids` are spelt as this run spells them."""

    path: Path
    ids: frozenset[str]
    speller: Speller

    @classmethod
    def of(cls, path: Path, written: Iterable[str], speller: Speller) -> "PassingList":
        return cls(path, frozenset(each for entry in written for each in speller.ids_for(entry)), speller)

    def objection(self, case_id: str, status: str, reason: str | None) -> str | None:
        if status not in ("refused", "skipped") or case_id not in self.ids:
            return None
        return f"it used to pass, and is now {status}: {reason}\nif that is meant, take it out of {self.path}"

    def add(self, passed: Iterable[str]) -> None:
        """Reads the file again under a lock, as another run may have added too."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        folder = os.open(self.path.parent, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            lines = read_lines(self.path) if self.path.exists() else [Line(1, _HEADER, "", "")]
            stored = self.of(self.path, filter(None, map(_id_on, lines)), self.speller)
            if new := set(passed) - stored.ids:
                replace_text(self.path, "\n".join([*_with_added(lines, new), ""]))
        finally:
            os.close(folder)


def read_ids(path: Path) -> list[str]:
    return list(filter(None, map(_id_on, read_lines(path))))


def _id_on(line: Line) -> str:
    """A line that is no id would guard nothing, so it is an error."""
    if not line.entry:
        return ""
    # The second is for a port whose path has what looks like a comment.
    whole = _COMMENT_AFTER_A_PORT.fullmatch(line.text)
    for text in (line.entry.partition("#")[0], *([whole[1]] if whole else [])):
        if _is_an_id(text):
            return text
    raise ValueError(f"line {line.number} is not a case id like `qwen3-base-tp=2-forward`: {line.text}")


def _is_an_id(text: str) -> bool:
    if "*" in text or not (found := ID.fullmatch(text)) or not find_name(found["check"], CHECKS):
        return False
    try:
        parse_mesh(found["mesh"])
    except ValueError:
        return False
    return bool(
        re.fullmatch(r"\w[\w.+-]*", found["family"]) and _PORT.fullmatch(found["port"] or LIBRARY_PORT)
    )


def _with_added(lines: list[Line], new: set[str]) -> list[str]:
    """Sorted. A comment stays with the entry below it, unless it heads the file."""
    first = next((index for index, line in enumerate(lines) if line.entry), len(lines))
    header = [line.text for line in lines[:first] if line.text]
    blocks, above = [(each, [each]) for each in new], []
    for line in (line for line in lines[first:] if line.text):
        above.append(line.text)
        if line.entry:
            blocks.append((_id_on(line), above))
            above = []
    return [*header, *(text for _, block in sorted(blocks) for text in block), *above]
