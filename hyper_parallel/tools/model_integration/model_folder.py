"""Reads a model folder's config, indexes and safetensors headers. Loads no tensor."""

import json
import os
import re
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from hyper_parallel.tools.model_integration.lfs_pointer import read_lfs_pointer

_NUMBERED_SHARD = re.compile(r"(?P<stem>.*-)(?P<number>\d+)(?P<rest>-of-(?P<count>\d{1,6})\..*)")


def inspect_local_model_assets(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Returns `path`, `config`, `files` and `checkpoint` as JSON values."""
    if not isinstance(path, str | os.PathLike) or path == "" or not Path(path).expanduser().is_dir():
        raise ValueError(f"path={str(path)!r} is no folder")
    folder = Path(path).expanduser()
    try:
        files = sorted(entry.name for entry in folder.iterdir() if not entry.is_dir())
        # Hidden files are no part of the model; macOS leaves a `._name` beside each file that it copies.
        visible = [name for name in files if not name.startswith(".")]
        pointers = {name: pointer for name in visible if (pointer := read_lfs_pointer(folder / name))}
        has_config = "config.json" in files and "config.json" not in pointers
        return {
            "path": str(folder.resolve()),
            "config": _read_object(folder / "config.json") if has_config else {},
            "files": files,
            "checkpoint": _read_checkpoint(folder, visible, pointers),
        }
    except OSError as error:
        raise ValueError(f"path={str(path)!r} can't be read: {error}") from error


def _read_checkpoint(folder: Path, files: list[str], pointers: dict[str, Any]) -> dict[str, Any]:
    indexes = [name for name in files if name.endswith(".index.json")]
    weight_map, metadata = {}, {}
    # Where two formats hold a tensor, safetensors wins, as it does in transformers.
    for name in sorted(indexes, key=lambda name: ".safetensors" in name):
        if name not in pointers:
            own_map, metadata[name] = _read_index(folder / name)
            weight_map.update(own_map)
    shards = set(weight_map.values())
    if not shards:
        shards = _unindexed_shards(files)
        weight_map = {key: name for name in sorted(shards) for key in _header_keys(folder / name) or ()}
    # Behind an index that is a pointer, nobody knows which shards there should be.
    shards_are_known = bool(shards) and (bool(metadata) or not indexes)
    return {
        "keys": sorted(weight_map),
        "weight_map": dict(sorted(weight_map.items())),
        "metadata": metadata,
        "lfs_pointers": pointers,
        "weights_available": shards_are_known and all(holds_weights(folder / name) for name in shards),
    }


def _read_object(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} holds a {type(content).__name__}, not a JSON object")
    return content


def _read_index(path: Path) -> tuple[dict[str, str], dict[str, Any]]:
    index = _read_object(path)
    weight_map, metadata = index.get("weight_map"), index.get("metadata") or {}
    if not isinstance(weight_map, dict):
        raise ValueError(f"{path} is a broken index: weight_map={weight_map!r} is no JSON object")
    if not isinstance(metadata, dict):
        raise ValueError(f"{path} is a broken index: metadata={metadata!r} is no JSON object")
    for key, name in weight_map.items():
        if not isinstance(name, str) or not name or Path(name).is_absolute() or ".." in Path(name).parts:
            raise ValueError(f"{path} is a broken index: {key!r} maps to {name!r}, no file of this folder")
    return weight_map, metadata


def _unindexed_shards(files: list[str]) -> set[str]:
    """The weight files, with the absent ones that a name such as `model-00001-of-00003` implies."""
    shards = {name for name in files if name.endswith(".safetensors")}
    shards = shards or {name for name in files if name.startswith("pytorch_model") and name.endswith(".bin")}
    for match in filter(None, map(_NUMBERED_SHARD.fullmatch, sorted(shards))):
        digits = len(match["number"])
        shards |= {f"{match['stem']}{n:0{digits}}{match['rest']}" for n in range(1, int(match["count"]) + 1)}
    return shards


def _header_keys(path: Path) -> list[str] | None:
    """None unless it is a whole safetensors file: an interrupted download is shorter than its header says."""
    if not path.is_file():
        return None
    try:
        with safe_open(path, framework="numpy") as opened:
            return list(opened.keys())
    except SafetensorError:
        return None


def holds_weights(path: Path) -> bool:
    if path.suffix == ".safetensors":
        return bool(_header_keys(path))
    return path.is_file() and path.stat().st_size > 0 and read_lfs_pointer(path) is None
