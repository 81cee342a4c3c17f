"""A checkpoint's folder. Each save has a subfolder, and counts once the manifest is replaced to name it."""

import contextlib
import json
import re
import secrets
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from hyper_parallel.distributed.checkpoint.folders import sole_writer, sync_folder, write_durably

FORMAT = 1
NAME = "hyper_parallel_checkpoint.json"
SMALL_STATE = "small_state.pt"

_SAVE = re.compile(r"hyper_parallel_save_[0-9a-f]{16}")
_OWN_FILE = re.compile(rf"__\d+_\d+\.distcp|\.metadata(\.tmp)?|{re.escape(SMALL_STATE)}|{re.escape(NAME)}")


class LaterFormatError(ValueError):
    pass


@dataclass(frozen=True)
class Manifest:
    """`files` has the size and the CRC-32 of each file in the folder `save`."""

    save: Path
    files: dict[str, tuple[int, int]]

    def verify(self, rank: int, ranks: int) -> None:
        """Every rank must see every file. They share the reading."""
        for name, (size, _) in self.files.items():
            if not (path := self.save / name).is_file():
                raise ValueError(f"the checkpoint is damaged: {path} is missing")
            if (found := path.stat().st_size) != size:
                raise ValueError(f"the checkpoint is damaged: {path} has {found} bytes, not {size}")
        for name in sorted(self.files)[rank::ranks]:
            if _fingerprint(self.save / name) != self.files[name]:
                raise ValueError(f"the checkpoint is damaged: {self.save / name} is not what was saved")

    def commit(self) -> None:
        contents = {"format": FORMAT, "save": self.save.name, "files": self.files}
        write_durably(self.save / NAME, (json.dumps(contents, indent=1, sort_keys=True) + "\n").encode())
        sync_folder(self.save)
        (self.save / NAME).replace(self.save.parent / NAME)
        sync_folder(self.save.parent)


def read_manifest(folder: Path) -> Manifest:
    if not (path := folder / NAME).is_file():
        hint = "; from_pretrained opens a transformers folder" * (folder / "config.json").exists()
        raise ValueError(f"folder={str(folder)!r} holds no finished checkpoint: it has no {NAME}{hint}")
    try:
        contents = json.loads(path.read_bytes())
        if contents["format"] <= FORMAT:
            files = {name: (size, crc) for name, (size, crc) in contents["files"].items()}
            if not (_SAVE.fullmatch(contents["save"]) and all(map(_OWN_FILE.fullmatch, files))):
                raise ValueError("it names files that no save writes")
            return Manifest(folder / contents["save"], files)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"the checkpoint is damaged: {path} can't be read: {error!r}") from None
    raise LaterFormatError(
        f"folder={str(folder)!r} holds a checkpoint of format {contents['format']}, and this version of "
        f"hyper_parallel knows formats up to {FORMAT}; upgrade it"
    )


@contextlib.contextmanager
def new_save(folder: Path) -> Iterator[str]:
    """The name of an empty subfolder. What interrupted saves left is removed first, to make room."""
    with sole_writer(folder):
        _remove_unused_saves(folder)
        (save := folder / f"hyper_parallel_save_{secrets.token_hex(8)}").mkdir()
        try:
            yield save.name
        finally:
            with contextlib.suppress(OSError):
                _remove_unused_saves(folder)


def _remove_unused_saves(folder: Path) -> None:
    """Only files of the names that a save writes, in subfolders of the names that it makes."""
    try:
        current = read_manifest(folder).save if (folder / NAME).exists() else None
    except LaterFormatError:
        raise
    except ValueError:  # any of them may be the good one, until a new manifest is there
        return
    for save in folder.iterdir():
        if _SAVE.fullmatch(save.name) and save != current and not save.is_symlink():
            with contextlib.suppress(OSError):  # what stays only takes room
                for name in _own_files(save):
                    (save / name).unlink()
                save.rmdir()


def fingerprints(save: Path, rank: int) -> dict[str, tuple[int, int]]:
    """Of the files that this rank wrote, which a network file system may not show to the others yet."""
    writers = {name: int(name.split("_")[2]) if name.endswith(".distcp") else 0 for name in _own_files(save)}
    return {name: _fingerprint(save / name) for name, writer in writers.items() if writer == rank}


def _own_files(save: Path) -> list[str]:
    return [path.name for path in save.iterdir() if _OWN_FILE.fullmatch(path.name)]


def _fingerprint(path: Path) -> tuple[int, int]:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            crc = zlib.crc32(block, crc)
        return file.tell(), crc
