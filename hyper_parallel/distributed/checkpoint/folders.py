"""What checkpoints and exports need of the file system."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def as_folder(folder: Any) -> Path:
    if not isinstance(folder, str | os.PathLike):
        raise ValueError(f"folder={type(folder).__name__} is no path; the folder comes before the model")
    return Path(folder).expanduser()


@contextlib.contextmanager
def sole_writer(folder: Path) -> Iterator[None]:
    """Makes the folder. A save clears away unfinished ones, so it would destroy another job's."""
    folder.mkdir(parents=True, exist_ok=True)
    with _opened(folder) as descriptor:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"another job is saving in folder={str(folder)!r}; give each its own") from None
        except OSError:  # some file systems have no locks
            pass
        yield


def write_durably(path: Path, contents: bytes) -> None:
    path.write_bytes(contents)
    sync_file(path)


def sync_file(path: Path) -> None:
    with _opened(path) as descriptor:
        os.fsync(descriptor)


def sync_folder(folder: Path) -> None:
    with _opened(folder) as descriptor, contextlib.suppress(OSError):  # some file systems can't
        os.fsync(descriptor)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
