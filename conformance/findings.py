"""What a case can come to. Free of torch, so that the pytest process can read it."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from conformance.text import encodable

Kind = Literal["value", "structure", "hang", "crash", "snapshot"]
Status = Literal["passed", "failed", "refused", "skipped"]
# A finding's place when the port is not to blame.
THE_REFERENCE = "the reference"


@dataclass(frozen=True)
class Reading:
    """One tensor's error and the error allowed, both relative to its largest element."""

    name: str
    error: float
    bound: float


@dataclass(frozen=True)
class Finding:
    """Where a port and its reference differ, and how. `readings` follow the pass that went wrong."""

    kind: Kind
    where: str
    ranks: tuple[int, ...]
    message: str
    readings: tuple[Reading, ...] = ()

    def with_line(self, line: str) -> "Finding":
        return replace(self, message=f"{self.message}\n{line}")


class Failure(Exception):
    """Ends a case as failed."""

    def __init__(
        self, kind: Kind, where: str, ranks: Iterable[int], message: str, readings: Iterable[Reading] = ()
    ) -> None:
        self.finding = Finding(kind, where, tuple(sorted(ranks)), message, tuple(readings))
        super().__init__(kind, where, self.finding.ranks, message, self.finding.readings)

    def __str__(self) -> str:
        return self.finding.message

    def with_line(self, line: str) -> "Failure":
        """Adds it to the message."""
        self.finding = self.finding.with_line(line)
        return self


class RankRaised(Failure):
    """`error_types` are the names of the exception's class and of its bases."""

    error_types: tuple[str, ...] = ()


class RankDied(Failure):
    signals: tuple[int, ...] = ()


class Refusal(Exception):
    """Ends a case as refused: the port, or this machine, can't run it."""


class Skip(Exception):
    """Ends a case as skipped: the check has nothing to judge."""


@dataclass
class Outcome:
    """A case's result. `facts` is what its snapshot holds, and `output` what the ranks printed.

    `earlier_checks` had run on the same built port. `unreached` are the weights that no batch reached.
    `declined` are the features and conditions that the port was not asked for.
    """

    status: Status
    finding: Finding | None = None
    reason: str | None = None
    facts: Any = None
    notes: list[str] = field(default_factory=list)
    output: str = ""
    earlier_checks: tuple[str, ...] = ()
    is_refused_by_the_port: bool = False
    unreached: tuple[str, ...] = ()
    declined: tuple[str, ...] = ()

    def encodable(self) -> "Outcome":
        """A port's messages and names may quote a file name that is not UTF-8."""
        finding = self.finding and replace(
            self.finding,
            where=encodable(self.finding.where),
            message=encodable(self.finding.message),
            readings=tuple(replace(each, name=encodable(each.name)) for each in self.finding.readings),
        )
        reason, notes = self.reason and encodable(self.reason), list(map(encodable, self.notes))
        return replace(self, finding=finding, reason=reason, notes=notes)


def name_ranks(ranks: Iterable[int]) -> str:
    """'rank 0', 'ranks 0 and 1', 'ranks 0, 1 and 3'."""
    *others, last = sorted(ranks)
    return f"ranks {', '.join(map(str, others))} and {last}" if others else f"rank {last}"
