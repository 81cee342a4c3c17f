"""An export's folder. transformers writes into a subfolder, and only a complete export moves out of it."""

import contextlib
import json
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from hyper_parallel.distributed.checkpoint.folders import sole_writer, sync_file, sync_folder, write_durably

_DRAFT = re.compile(r"hyper_parallel_export_[0-9a-f]{16}")
# The field of a config that tells transformers where the weights are.
_POINTER = "transformers_weights"


@contextlib.contextmanager
def drafting(folder: Path) -> Iterator[Path]:
    """An empty subfolder. What interrupted exports left is removed first, to make room."""
    with sole_writer(folder):
        _remove_unused_drafts(folder)
        (draft := folder / f"hyper_parallel_export_{secrets.token_hex(8)}").mkdir()
        try:
            yield draft
        finally:
            _remove_unused_drafts(folder)


def require_no_adapter(folder: Path) -> None:
    if (folder / ADAPTER_CONFIG_NAME).exists():
        raise ValueError(
            f"folder={str(folder)!r} holds an adapter, which transformers would load on top of this model; "
            "export to another folder"
        )


def publish(draft: Path, variant: str | None) -> None:
    """Replaces the export beside `draft`. Other files there are left alone."""
    folder = draft.parent
    names = sorted(path.relative_to(draft) for path in draft.rglob("*") if path.is_file())
    for name in names:
        sync_file(draft / name)
    old = _replaced_weights(folder, names, variant)
    if Path(CONFIG_NAME) in names and not variant and (folder / CONFIG_NAME).exists():
        _point_at(draft)
    # Without its index, a mix of old and new shards can't be loaded. So that goes first, and comes last.
    for path in old:
        if path.suffix == ".json":
            path.unlink()
    for name in sorted(names, key=lambda name: name.suffix == ".json"):
        if name != Path(CONFIG_NAME):
            _place(draft, name)
    for path in old:
        if path.relative_to(folder) not in names:
            path.unlink(missing_ok=True)
    if Path(CONFIG_NAME) in names:
        sync_folder(folder)
        _place(draft, Path(CONFIG_NAME))
    sync_folder(folder)


def _replaced_weights(folder: Path, names: list[Path], variant: str | None) -> list[Path]:
    """Of the export before. A loader might prefer one of these to the new files."""
    infix = re.escape(f".{variant}" if variant else "")
    of_a_model = rf"model{infix}(-\d{{5}}-of-\d{{5}})?\.safetensors|model\.safetensors\.index{infix}\.json"
    kinds = {CONFIG_NAME: of_a_model, ADAPTER_CONFIG_NAME: r"adapter_model\.(safetensors|bin)"}
    return [
        path
        for name in names
        if name.name in kinds and (folder / name).parent.is_dir()
        for path in (folder / name).parent.iterdir()
        if re.fullmatch(kinds[name.name], path.name)
    ]


def _point_at(draft: Path) -> None:
    """Switches to the new config and weights with one rename, so that the old files can go one by one."""
    weights = SAFE_WEIGHTS_NAME
    if (draft / SAFE_WEIGHTS_INDEX_NAME).exists():
        index = json.loads((draft / SAFE_WEIGHTS_INDEX_NAME).read_bytes())
        index["weight_map"] = {key: f"{draft.name}/{file}" for key, file in index["weight_map"].items()}
        write_durably(draft / (weights := f"draft.{SAFE_WEIGHTS_INDEX_NAME}"), json.dumps(index).encode())
    config = json.loads((draft / CONFIG_NAME).read_bytes()) | {_POINTER: f"{draft.name}/{weights}"}
    write_durably(pointing := draft / f"draft.{CONFIG_NAME}", json.dumps(config).encode())
    sync_folder(draft)
    pointing.replace(draft.parent / CONFIG_NAME)
    sync_folder(draft.parent)


def _place(draft: Path, name: Path) -> None:
    """The draft keeps its file, since the config may point at it."""
    spare, target = draft / "draft.spare", draft.parent / name
    try:
        os.link(draft / name, spare)
    except OSError:  # some file systems have no hard links
        shutil.copyfile(draft / name, spare)
        sync_file(spare)
    target.parent.mkdir(parents=True, exist_ok=True)
    spare.replace(target)


def _remove_unused_drafts(folder: Path) -> None:
    config = (folder / CONFIG_NAME).read_bytes() if (folder / CONFIG_NAME).exists() else b""
    for path in folder.iterdir():
        if _DRAFT.fullmatch(path.name) and f'"{path.name}/'.encode() not in config:
            shutil.rmtree(path, ignore_errors=True)  # what stays only takes room
