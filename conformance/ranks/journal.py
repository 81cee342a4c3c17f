"""Each rank's collectives, in a file that outlives the rank, and what the files say together."""

import json
from collections import defaultdict
from dataclasses import astuple, dataclass
from pathlib import Path

from conformance.findings import name_ranks

POINT_TO_POINT = ("send", "recv")


@dataclass(frozen=True)
class Call:
    """One collective. `payload` is what all members must agree on, and empty where they need not."""

    group: str
    members: list[int]
    op: str
    payload: str
    caller: str

    def to_line(self) -> bytes:
        return json.dumps(astuple(self)).encode() + b"\n"

    def __str__(self) -> str:
        return f"{self.op}{f' of {self.payload}' if self.payload else ''}, called at {self.caller}"


@dataclass(frozen=True)
class Disagreement:
    """`certain`: members made different calls. Otherwise `ranks` have yet to make one that others made."""

    certain: bool
    ranks: list[int]
    where: str
    message: str


def read_journal(path: Path) -> list[Call]:
    *whole_lines, _ = path.read_bytes().split(b"\n")
    return [Call(*json.loads(line)) for line in whole_lines]


def find_disagreement(journals: list[list[Call]]) -> Disagreement | None:
    """The first call in any group that its members don't all make alike."""
    groups: dict[tuple[str, tuple[int, ...]], dict[int, list[Call]]] = defaultdict(lambda: defaultdict(list))
    for rank, journal in enumerate(journals):
        for call in journal:
            if call.op not in POINT_TO_POINT:
                groups[call.group, tuple(call.members)][rank].append(call)
    found = (_in_group(members, calls) for (_, members), calls in groups.items())
    return max(filter(None, found), key=lambda disagreement: disagreement.certain, default=None)


def _in_group(members: tuple[int, ...], calls: dict[int, list[Call]]) -> Disagreement | None:
    for turn in range(max(map(len, calls.values()))):
        made = {rank: calls[rank][turn] for rank in members if turn < len(calls[rank])}
        absent = [rank for rank in members if rank not in made]
        certain = len({(call.op, call.payload) for call in made.values()}) > 1
        if not certain and not absent:
            continue
        callers = defaultdict(list)
        for rank, call in made.items():
            callers[str(call)].append(rank)
        lines = [f"{name_ranks(ranks)}: {call}" for call, ranks in callers.items()]
        where = next(iter(made.values())).caller
        if certain:
            headline = f"{name_ranks(made)} made different collective calls at the same turn"
            return Disagreement(True, list(made), where, "\n".join([headline, *lines]))
        headline = f"{name_ranks(absent)} never joined a collective"
        return Disagreement(False, absent, where, "\n".join([headline, *lines]))
    return None
