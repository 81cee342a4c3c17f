"""From an op's samples to examples: fixed calls in many layouts, and what Hypothesis's tapes say."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

from conformance.ports.hyper_parallel.layout_oracle.examples import (
    REDUCTIONS,
    Example,
    Op,
    Place,
    Places,
    Spread,
)
from conformance.ports.hyper_parallel.layout_oracle.functions import sample_function_of
from conformance.ports.hyper_parallel.layout_oracle.samples import Draw, Sample, Slot

TAPE_LENGTH = 96
_LAYOUT_BYTES = 32
# Up to here, the table has every mix of replicas, shards and pending sums.
_FULL_TABLE = 64


def meshes_for(ranks: int) -> list[tuple[int, ...]]:
    """Of one, two and three axes, as square as they can be."""
    rows = _least_side(ranks, 2)
    layers = _least_side(ranks, 3)
    depth = _least_side(ranks // layers, 2)
    return [(ranks,), (rows, ranks // rows), (depth, layers, ranks // layers // depth)]


def fixed_examples(op: Op, ranks: int) -> list[Example]:
    examples = []
    samples = list(sample_function_of(op)(Draw(ranks)))
    line, grid, _ = meshes_for(ranks)
    for sample in samples:
        first, *other_forms = _forms_for(op, sample)
        examples += [_example(op, first, sample, line, [each], tabled=True) for each in _table(sample)]
        splitting = sound_choices(sample)[1:][:3] or sound_choices(sample)
        examples += [_example(op, form, sample, line, [each]) for form in other_forms for each in splitting]
        if min(grid) > 1:
            examples += _on_two_axes(op, first, sample, grid, crossed=sample is samples[0])
    if unsampled := set(op.forms) - {example.form for example in examples}:
        raise ValueError(f"there is no sample for {', '.join(sorted(unsampled))}")
    return examples


def drawn_examples(op: Op, ranks: int, tapes: Iterable[bytes], seed: int) -> list[Example]:
    return [_drawn(op, ranks, tape, seed % 2**32) for tape in tapes]


@functools.lru_cache(maxsize=16)
def sound_choices(sample: Sample) -> list[Places]:
    """The uses of one mesh axis that a rule must accept, each with a place for every tensor."""
    slots = sample.slots
    labels = sorted({label for slot in slots for label in slot.labels if label.islower()})
    return [
        (None,) * len(slots),
        *(tuple(s.labels.index(label) if label in s.labels else None for s in slots) for label in labels),
        *(tuple(op if n in group else None for n in range(len(slots))) for op, group in sample.passages),
    ]


def _table(sample: Sample) -> list[Places]:
    slots, sound = sample.slots, sound_choices(sample)
    options = [_places_for(slot, ["sum"]) for slot in slots]
    if math.prod(map(len, options)) <= _FULL_TABLE:
        choices = list(itertools.product(*options))
    else:
        choices = [
            _changed(each, n, place) for each in sound for n in range(len(slots)) for place in options[n]
        ]
    # One place in any set of the tensors.
    for place in [*range(max(len(slot.shape) for slot in slots)), *REDUCTIONS]:
        choices += itertools.product(*([None, place][: 1 + (place in _places_for(slot))] for slot in slots))
    return list(dict.fromkeys([*choices, *sound]))


def _on_two_axes(
    op: Op, form: str, sample: Sample, grid: tuple[int, ...], crossed: bool
) -> Iterator[Example]:
    choices = [each for each in sound_choices(sample)[1:] if set(each).isdisjoint(REDUCTIONS[1:])]
    if crossed:
        for pair in itertools.product(choices, repeat=2):
            yield _example(op, form, sample, grid, pair)
    # One dimension over both axes, where the later axis cuts first in all tensors or only in one.
    for choice in choices[: None if crossed else 1]:
        split = [number for number, place in enumerate(choice) if isinstance(place, int)]
        for reversed_in in dict.fromkeys([tuple(split), tuple(split[:1])] if split else []):
            orders = [(1, 0) if number in reversed_in else (0, 1) for number in range(len(choice))]
            yield _example(op, form, sample, grid, [choice, choice], orders)


def _drawn(op: Op, ranks: int, tape: bytes, seed: int) -> Example:
    draw = Draw(ranks, tape[:_LAYOUT_BYTES])
    sample = draw.choice(list(sample_function_of(op)(Draw(ranks, tape[_LAYOUT_BYTES:]))))
    form, mesh = draw.choice(_forms_for(op, sample)), draw.choice(meshes_for(ranks))
    # DTensor doesn't let a tensor mix a pending max or min with another kind.
    kinds = draw.choice([("sum",), ("sum", "avg"), ("max",), ("min",)])
    sound = [each for each in sound_choices(sample) if set(each) & set(REDUCTIONS) <= set(kinds)]
    choices = [draw.choice(sound) for _ in mesh]
    permutations = list(itertools.permutations(range(len(mesh))))
    orders = [draw.choice(permutations)] * len(sample.slots)
    # Layouts drawn freely are nearly all refused. The faults lie next to the sound ones.
    for _ in range(draw.choice([0, 0, 1, 1, 2])):
        axis, number = draw.choice(range(len(mesh))), draw.choice(range(len(sample.slots)))
        choices[axis] = _changed(choices[axis], number, draw.choice(_places_for(sample.slots[number], kinds)))
    if draw.choice([False] * 7 + [True]):
        orders[draw.choice(range(len(orders)))] = draw.choice(permutations)
    return _example(op, form, sample, mesh, choices, orders, seed=seed)


def _example(
    op: Op,
    form: str,
    sample: Sample,
    mesh: tuple[int, ...],
    choices: Sequence[Places],
    orders: Sequence[tuple[int, ...]] = (),
    tabled: bool = False,
    seed: int = 0,
) -> Example:
    """`choices`: for each mesh axis, the place of every tensor."""
    orders = orders or [tuple(range(len(mesh)))] * len(sample.slots)
    spreads = tuple(map(Spread, zip(*choices, strict=True), orders))
    sound = sound_choices(sample)
    # A split may leave another kind of reduction than an extreme that is pending on the next axis.
    may_mix = len(set(choices) - {sound[0]}) > 1 and any({"max", "min"} & set(each) for each in choices)
    required = all(each in sound for each in choices) and len(set(orders)) == 1 and not may_mix
    return Example(op.name, form, sample, mesh, spreads, required, tabled, seed=seed)


def _forms_for(op: Op, sample: Sample) -> list[str]:
    return [form for form in op.forms if sample.owner in (None, form.partition(".")[0])]


def _places_for(slot: Slot, reductions: Sequence[str] = REDUCTIONS) -> list[Place]:
    # Integers have no average, and truth values no sum either.
    integers = ("integer", "index", "distinct", "cancelling integer")
    impossible = {"bool": ("sum", "avg"), **dict.fromkeys(integers, ("avg",))}
    pending = [name for name in reductions if name not in impossible.get(slot.values, ())]
    return [None, *range(len(slot.shape)), *pending]


def _changed(choice: Places, number: int, place: Place) -> Places:
    return (*choice[:number], place, *choice[number + 1 :])


def _least_side(count: int, sides: int) -> int:
    return max(side for side in range(1, count + 1) if count % side == 0 and side**sides <= count)
