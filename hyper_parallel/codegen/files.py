"""A generated folder: the modeling file, its diff against the source, and a manifest of hashes."""

import difflib
import hashlib
import importlib.util
import json
import linecache
import os
import sys
import tempfile
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from types import ModuleType
from typing import Any

import transformers

from hyper_parallel.codegen.generator import generate_modeling
from hyper_parallel.splitting import Instructions
from hyper_parallel.tools.empty_model import empty_model_of

MANIFEST, _FORMAT = "manifest.json", 1


def write_folder(folder: Path, model: Any, recipe: Path | None, sizes: Mapping[str, int]) -> dict[str, Any]:
    """Returns the manifest, which is written last. Replaces only what an earlier call wrote."""
    contents, manifest = _contents(folder, model, recipe, sizes)
    texts = {**contents, MANIFEST: json.dumps(manifest, indent=1) + "\n"}
    try:
        _require_nothing_lost(folder, contents)
        folder.mkdir(parents=True, exist_ok=True)
        # All are written before any is replaced, so that a full disk leaves the earlier ones.
        with tempfile.TemporaryDirectory(prefix=".draft-", dir=folder) as drafts:
            for name, text in texts.items():
                Path(drafts, name).write_bytes(text.encode())
            for name in texts:
                Path(drafts, name).replace(folder / name)
    except OSError as error:
        raise ValueError(f"{folder} can't be written: {error}") from None
    return manifest


def _require_nothing_lost(folder: Path, contents: Mapping[str, str]) -> None:
    way_out = "move it away, or name another --output"
    stored = {}
    if (path := folder / MANIFEST).exists():
        try:
            earlier = json.loads(path.read_bytes())
            stored, source, written_in = dict(earlier["sha256"]), earlier["source"], int(earlier["format"])
        except (ValueError, LookupError, TypeError):
            raise ValueError(f"{path} was not written by codegen; {way_out}") from None
        if written_in > _FORMAT:
            raise ValueError(f"{path} is from a later release; {way_out}")
        # Without its manifest, `check` would pass whatever became of that model's files.
        for name in stored:
            if "." in name and name not in contents and (folder / name).exists():
                raise ValueError(f"{folder / name} was generated from another model, {source}; {way_out}")
    for name, text in contents.items():
        if (path := folder / name).exists() and _hash_of_file(path) not in (stored.get(name), _hash(text)):
            what = "has been edited" if name in stored else "was not written by codegen"
            raise ValueError(f"{path} {what}; {way_out}")


def find_drift(folder: Path) -> list[str]:
    """What has changed since the folder was generated."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["format"] > _FORMAT:
            raise ValueError("it is from a later release")
        config = transformers.AutoConfig.for_model(**manifest["config"])
        recipe = manifest["recipe"] and folder / manifest["recipe"]
        stored, sizes = dict(manifest["sha256"]), dict(manifest["sizes"])
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise ValueError(f"{folder / MANIFEST} is no manifest of a generated folder: {error!r}") from None
    try:
        contents, fresh = _contents(folder, empty_model_of(config), recipe, sizes)
    except ValueError as error:
        return [f"the recipe no longer applies: {error}"]
    drift = [
        f"the {name} has changed"
        for name in ("recipe", "source")
        if fresh["sha256"][name] != stored.get(name)
    ]
    if not drift and fresh["sha256"] != stored:
        drift.append("a component, a factory or the generator has changed")
    for name in contents:
        if not (path := folder / name).is_file():
            drift.append(f"{name} is missing")
        elif _hash_of_file(path) != stored.get(name):
            drift.append(f"{name} has been edited")
    return drift


def import_generated(folder: Path) -> ModuleType:
    """Under a name of its own, since transformers reads a class's source through `sys.modules`."""
    (path,) = folder.glob("modeling_*.py")
    text = path.read_text("utf-8-sig")
    name = f"{path.stem}_{_hash(text)[:16]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None  # noqa: PT018
        linecache.cache[str(path)] = (
            len(text),
            None,
            text.splitlines(True),
            str(path),
        )  # it outlives the file
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


def _contents(
    folder: Path, model: Any, recipe: Path | None, sizes: Mapping[str, int]
) -> tuple[dict[str, str], dict[str, Any]]:
    instructions, module = (
        Instructions.of(recipe, model.config).without_ranks(model, sizes),
        type(model).__module__,
    )
    assert instructions.recipe
    try:
        made = generate_modeling(model, instructions.recipe, sizes)
    except ValueError as error:
        raise ValueError(f"recipe={instructions.title!r}: {error}") from error
    name = module.rpartition(".")[2]
    before, after = (text.splitlines(keepends=True) for text in (made.source, made.text))
    diff = difflib.unified_diff(before, after, f"{module.replace('.', '/')}.py", f"{name}.py")
    contents = {f"{name}.py": made.text, f"{name}.diff": "".join(diff)}
    # Of what it says, so that a comment or a line ending is no drift.
    meaning = instructions.recipe.model_dump_json(by_alias=True, exclude_unset=True)
    config = json.loads(model.config.to_json_string()) | {"architectures": [type(model).__name__]}
    config.pop("transformers_version", None)
    return contents, {
        "format": _FORMAT,
        "source": module,
        "transformers": version("transformers"),
        "recipe": recipe and Path(os.path.relpath(recipe.resolve(), folder.resolve())).as_posix(),
        "sizes": {axis: size for axis, size in sizes.items() if size > 1},
        "sha256": {
            key: _hash(text) for key, text in {"recipe": meaning, "source": made.source, **contents}.items()
        },
        "written_replacements": made.written,
        "run_time_replacements": made.run_time,
        "config": config,
    }


def _hash_of_file(path: Path) -> str:
    """Of its text, so that line endings don't count."""
    return _hash(path.read_text("utf-8-sig", "replace"))


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
