"""From an op's signature to examples: fixed calls in many layouts, and Hypothesis's draws."""

import itertools
import math
from collections.abc import Callable, Sequence

from hypothesis import strategies as st

from conformance.checks.drawing import visit_draws
from conformance.checks.layout_oracle.examples import Example, Operand, Place, Places
from conformance.checks.layout_oracle.signatures import Call, Signature, Slot

_REDUCTIONS = ("sum", "avg", "max", "min")


def tabled_examples(op: str, call: Call, world_size: int) -> list[Example]:
    """On one axis: every mix of replicas, shards and pending sums, then the other reductions."""
    choices = list(itertools.product(*(_places_for(slot, ["sum"]) for slot in call.slots)))
    choices += [
        tuple(reduction if number in group else None for number in range(len(call.slots)))
        for group in call.linear_in or [(0,)]
        for reduction in _REDUCTIONS[1:]
    ]
    return [_example(op, call, (world_size,), [choice]) for choice in choices]


def crossed_examples(op: str, call: Call, world_size: int) -> list[Example]:
    """Every pair of sound choices on the squarest mesh, if sums can be pending on both axes."""
    rows = max(rows for rows in range(1, math.isqrt(world_size) + 1) if world_size % rows == 0)
    if rows == 1 or not call.linear_in:
        return []
    pairs = itertools.product(call.sound_choices(), repeat=2)
    return [_example(op, call, (rows, world_size // rows), pair) for pair in pairs]


def explore(
    op: str, signature: Signature, world_size: int, seed: int, visit: Callable[[Example], None]
) -> None:
    visit_draws(_examples(op, signature.calls, world_size, seed), signature.draws, f"{op} {seed}", visit)


@st.composite
def _examples(
    draw: st.DrawFn, op: str, calls: st.SearchStrategy[Call], world_size: int, seed: int
) -> Example:
    grids = [(rows, world_size // rows) for rows in range(1, world_size + 1) if world_size % rows == 0]
    # Those with two real axes are the hardest, so they come twice.
    mesh = draw(st.sampled_from([(world_size,), *grids, *grids[1:-1]]))
    call = draw(calls)
    # DTensor allows a tensor one kind of pending reduction.
    reduction = draw(st.sampled_from(_REDUCTIONS))
    choices = [draw(st.sampled_from(call.sound_choices())) for _ in mesh]
    # Layouts drawn freely are nearly all refused. The faults lie next to the sound ones.
    for _ in range(draw(st.sampled_from([0, 0, 1, 2]))):
        axis, number = draw(st.integers(0, len(mesh) - 1)), draw(st.integers(0, len(call.slots) - 1))
        has_sum = any(choice[number] == "sum" for choice in choices)
        place = draw(st.sampled_from(_places_for(call.slots[number], ["sum" if has_sum else reduction])))
        choices[axis] = (*choices[axis][:number], place, *choices[axis][number + 1 :])
    with_gradients = draw(st.sampled_from([True, True, True, False]))
    return _example(op, call, mesh, choices, with_gradients, seed % 2**32)


def _places_for(slot: Slot, reductions: Sequence[str]) -> list[Place]:
    # The mean of integers is none.
    pending = [name for name in reductions if slot.values != "index" or name != "avg"]
    return [None, *range(len(slot.shape)), *pending]


def _example(
    op: str,
    call: Call,
    mesh: tuple[int, ...],
    choices: Sequence[Places],
    with_gradients: bool = True,
    seed: int = 0,
) -> Example:
    """`choices`: for each mesh axis, the place of every tensor."""
    places = zip(*choices, strict=True)
    args = tuple(
        Operand(arg.shape, next(places), arg.values, arg.limit) if isinstance(arg, Slot) else arg
        for arg in call.args
    )
    sound = call.sound_choices()
    return Example(op, mesh, args, call.kwargs, all(each in sound for each in choices), with_gradients, seed)
