"""Each rank's collectives, in a file that outlives the rank, and what the files say together."""

import functools
import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from conformance.findings import name_ranks
from conformance.ranks.current_module import Place
from conformance.ranks.worker import Worker

POINT_TO_POINT = ("send", "recv")


class Call(NamedTuple):
    """One collective. `payload` is what all members must agree on, and empty where they need not."""

    group: str
    members: Sequence[int]
    op: str
    payload: str
    caller: str
    place: Place

    def __str__(self) -> str:
        return (
            f"{self.op}{f' of {self.payload}' if self.payload else ''}{self.place}, called at {self.caller}"
        )


@dataclass(frozen=True)
class Disagreement:
    """`certain`: members made different calls. Otherwise `ranks` have yet to make one that others made."""

    certain: bool
    ranks: list[int]
    where: str
    message: str


@functools.lru_cache(maxsize=4096)
def line_of(call: Call) -> bytes:
    return json.dumps(call).encode() + b"\n"


def read_journal(worker: Worker) -> list[Call]:
    *whole_lines, _ = worker.read("calls").split(b"\n")
    calls = json.loads(b"[%b]" % b",".join(whole_lines))
    return [Call(*call[:5], Place(*call[5])) for call in calls]  # type: ignore[call-arg]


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
    # Calls of one kind and size pair up even when a rank has skipped one. Then their places differ.
    parted = None
    for turn in range(max(map(len, calls.values()))):
        made = {rank: calls[rank][turn] for rank in members if turn < len(calls[rank])}
        absent = [rank for rank in members if rank not in made]
        certain = len({(call.op, call.payload) for call in made.values()}) > 1
        if not certain and not absent:
            parted = parted or (made if len({call.place for call in made.values()}) > 1 else None)
            continue
        headline = f"{name_ranks(absent or made)} never joined a collective"
        if certain:
            headline = f"{name_ranks(made)} made different collective calls at the same turn"
        lines = [headline, *_by_call(made)]
        if parted:
            lines += ["earlier, calls from different modules were paired", *_by_call(parted)]
        # The rank that is ahead has skipped the call of the one behind.
        first = min((parted or made).values(), key=lambda call: call.place.order)
        return Disagreement(
            certain, list(made) if certain else absent, first.place.name or first.caller, "\n".join(lines)
        )
    return None


def _by_call(made: dict[int, Call]) -> list[str]:
    callers = defaultdict(list)
    for rank, call in made.items():
        callers[str(call)].append(rank)
    return [f"{name_ranks(ranks)}: {call}" for call, ranks in callers.items()]
