"""Recognises the small text file that a clone without Git LFS has in place of a large one."""

import re
from pathlib import Path
from typing import Any

_MOST_BYTES = 1024  # by the pointer format
_FIRST_LINE = "version https://git-lfs.github.com/spec/"


def read_lfs_pointer(path: Path) -> dict[str, Any] | None:
    """None for any other file. Size alone does not tell: a real weight file may be as small."""
    if not path.is_file() or path.stat().st_size > _MOST_BYTES:
        return None
    text = path.read_text(encoding="utf-8-sig", errors="replace").lstrip()
    if not text.startswith(_FIRST_LINE):
        return None
    oid = re.search(r"^oid (sha256:([0-9a-f]+))\s*$", text, re.MULTILINE)
    size = re.search(r"^size ([0-9]+)\s*$", text, re.MULTILINE)
    if not oid or not size:
        missing = "size <bytes>" if oid else "oid sha256:<hex>"
        raise ValueError(f"{path} is a broken Git-LFS pointer: it has no line {missing!r}")
    digest, payload_size = oid[2], int(size[1])
    # Where `git lfs fetch` leaves a payload that is not checked out yet.
    payload = path.parent / ".git/lfs/objects" / digest[:2] / digest[2:4] / digest
    available = payload.is_file() and payload.stat().st_size == payload_size
    return {"oid": oid[1], "payload_size": payload_size, "payload_available": available}
