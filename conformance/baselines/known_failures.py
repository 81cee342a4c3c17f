"""An adopter's list of the cases that are known to fail. Users keep these files, so the format only grows."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from conformance.baselines.list_files import read_lines
from conformance.baselines.spellings import Speller


@dataclass(frozen=True)
class KnownFailure:
    """`cases` is a pattern for ids, and `where` one for the finding's place."""

    line: int
    cases: str
    where: str
    reason: str
    # `cases`, with its port, mesh and names as this run writes them.
    respelt: frozenset[str] = frozenset()

    def spelt_by(self, speller: Speller) -> "KnownFailure":
        return replace(self, respelt=frozenset(speller.ids_for(self.cases)))

    def covers(self, case_id: str) -> bool:
        return any(_matches(pattern, case_id) for pattern in (self.cases, *self.respelt))

    def explains(self, case_id: str, where: str) -> bool:
        return self.covers(case_id) and _matches(self.where, where)

    def is_stale(self, records: list[dict[str, Any]]) -> bool:
        """Some of its cases ran and passed, and it explained none."""
        own = (record for record in records if self.covers(record["id"]))
        return not self.was_used(records) and any(record["status"] == "passed" for record in own)

    def was_used(self, records: list[dict[str, Any]]) -> bool:
        """Maybe for a merged model, whose failure was narrowed to one of its cases."""
        return any(self.line in record["known_failure_lines"] for record in records)


def read_known_failures(path: Path) -> list[KnownFailure]:
    """Each line is `CASES [@ WHERE] [# reason]`."""
    entries = []
    for number, _, entry, reason in read_lines(path):
        cases, _, where = (part.strip() for part in f" {entry}".partition(" @ "))
        if re.search(r" / | @|@$|^[^-*]+$", cases) or (where and not cases):
            raise ValueError(f"line {number} is not like `qwen3-base-tp=2-forward* @ *.mlp  # reason`")
        if cases:
            entries.append(KnownFailure(number, cases, where or "*", reason))
    return entries


def _matches(pattern: str, text: str) -> bool:
    """Only `*` is special, since ids hold paths."""
    return re.fullmatch(".*".join(map(re.escape, pattern.split("*"))), text) is not None
