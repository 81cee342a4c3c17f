"""The stored list of the cases that have passed. Users keep these files, so the format only grows."""

import fcntl
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from conformance.report.files import replace_text

_HEADER = "# Cases that have passed, and so may not be refused or skipped. --hp-passing-update adds to them."


@dataclass(frozen=True)
class PassingList:
    path: Path
    ids: frozenset[str]

    @classmethod
    def read(cls, path: Path) -> "PassingList":
        return cls(path, frozenset(_comments_and_ids(path)[1]))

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
            comments, ids = _comments_and_ids(self.path) if self.path.exists() else ([_HEADER], set())
            if new := set(passed) - ids:
                replace_text(self.path, "\n".join([*comments, *sorted(ids | new), ""]))
        finally:
            os.close(folder)


def _comments_and_ids(path: Path) -> tuple[list[str], set[str]]:
    lines = [line.strip() for line in path.read_text("utf-8-sig").splitlines() if line.strip()]
    comments = [line for line in lines if line.startswith("#")]
    return comments, set(lines).difference(comments)
