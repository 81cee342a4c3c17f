"""Samples for ops that only move values."""

import itertools
from functools import partial
from typing import Any

from conformance.ports.hyper_parallel.layout_oracle.catalogue.common import (
    ANY,
    Samples,
    a_dim,
    broadcast_from,
)
from conformance.ports.hyper_parallel.layout_oracle.samples import Draw, Sample, SampleFunction, Slot


def _moved(*args: Any, **kwargs: Any) -> Sample:
    return Sample(*args, **kwargs).lets_through(ANY, [0])


def _reshapes(draw: Draw) -> list[tuple[Slot, tuple[int, ...]]]:
    a, b, c = (draw.size(label) for label in "abc")
    heads, width = draw.ranks * draw.choice([1, 2]), draw.size("w", least=1)
    return [
        # Heads out of features and back: the split survives if the ranks divide the heads.
        (Slot((a, heads * width), "ah"), (a, heads, width)),
        (Slot((a, heads, width), "ahW"), (a, heads * width)),
        (Slot((a * b, c), "Xc"), (a, b, c)),
        (draw.tensor("ABc"), (a * b, c)),
        (draw.tensor("a1b"), (1, a, b)),
        # The shards have the right sizes, and the wrong elements.
        (Slot((3 * heads, 2 * heads), "xY"), (2 * heads, 3 * heads)),
        (draw.tensor("AB"), (b, a)),
    ]


def _reshape(draw: Draw) -> Samples:
    for x, shape in _reshapes(draw):
        yield _moved(x, shape if 0 in shape else (*shape[:-1], draw.choice([-1, shape[-1]])))


def _reshape_as(draw: Draw) -> Samples:
    for x, shape in _reshapes(draw)[1:3]:
        yield _moved(x, Slot(shape, "pqr"[: len(shape)]))


def _flatten(draw: Draw) -> Samples:
    yield _moved(draw.tensor("aBC"), 1)
    yield _moved(Slot((draw.ranks, draw.size("b"), draw.size("c")), "rBc"), 0, end_dim=1)
    yield _moved(draw.tensor(draw.labels().upper()))


def _unflatten(draw: Draw) -> Samples:
    a, b, c = draw.size("a"), draw.size("b", least=1), draw.size("c", least=1)
    yield _moved(Slot((a, b * c), "aX"), 1, (b, c))
    yield _moved(Slot((draw.ranks * b, a), "ra"), 0, (draw.ranks, -1))


def _squeeze(draw: Draw) -> Samples:
    draw.size("a", least=2)
    draw.size("b", least=2)
    yield _moved(draw.tensor("a1b"))
    yield _moved(draw.tensor("a1b"), draw.choice([1, -2, 0, (1, 2)]))
    # Each rank's shard has size 1, and the whole has not.
    yield _moved(Slot((max(draw.ranks, 2), 1), "r1"), 0)


def _unsqueeze(draw: Draw) -> Samples:
    labels = draw.labels()
    yield _moved(draw.tensor(labels), draw.choice([*range(1, len(labels) + 1), *range(-len(labels) - 1, 1)]))


def _two_dims(draw: Draw) -> Samples:
    yield _moved(draw.tensor("abc"), draw.choice([0, 1, -1]), draw.choice([2, -2, 0]))


def _permute(draw: Draw) -> Samples:
    yield _moved(draw.tensor("abc"), draw.choice([(2, 0, 1), (-1, 1, 0), *itertools.permutations(range(3))]))


def _as_it_is(draw: Draw, labels: str) -> Samples:
    yield _moved(draw.tensor(labels))


def _expand(draw: Draw) -> Samples:
    a, b, c = (draw.size(label) for label in "abc")
    yield _moved(draw.tensor("a1"), (c, draw.choice([a, -1]), b))


def _expand_as(draw: Draw) -> Samples:
    labels = draw.labels()
    yield _moved(draw.tensor(broadcast_from(draw, labels)), draw.tensor(labels))
    yield _moved(draw.tensor("a1"), draw.tensor("ab"))


def _repeat(draw: Draw) -> Samples:
    yield _moved(draw.tensor("aB"), draw.choice([(1, 2), (3, 1, 2), (1, 0)]))


def _tile(draw: Draw) -> Samples:
    yield _moved(draw.tensor("aB"), draw.choice([(2,), (3, 1, 2)]))


def _repeat_interleave(draw: Draw) -> Samples:
    labels, dim = a_dim(draw)
    repeats = draw.choice([2, 3, 1])
    yield _moved(draw.tensor(labels), repeats, dim)
    yield _moved(Slot((draw.ranks, 2), "ra"), repeats, dim=0, output_size=draw.ranks * repeats)
    yield _moved(draw.tensor("AB"), repeats)


def _narrow(draw: Draw) -> Samples:
    labels, dim = a_dim(draw)
    size = draw.size(labels[dim])
    start = draw.choice(range(size)[::-1])
    yield _moved(draw.tensor(labels), dim, start, draw.choice(range(size - start + 1)[::-1]))


def _select(draw: Draw) -> Samples:
    labels, dim = a_dim(draw)
    yield _moved(draw.tensor(labels), dim, draw.choice([0, -1]))


def _unbind(draw: Draw) -> Samples:
    labels, dim = a_dim(draw)
    yield _moved(draw.tensor(labels), dim)


def _cut(draw: Draw) -> Samples:
    labels, dim = a_dim(draw)
    yield _moved(draw.tensor(labels), draw.choice([2, 3, 1]), dim=dim)


def _split(draw: Draw) -> Samples:
    yield from _cut(draw)
    yield _moved(Slot((3, draw.size("b")), "Xb"), [1, 0, 2])


def _cat(draw: Draw) -> Samples:
    labels, dim = a_dim(draw)
    x, y = draw.tensor(labels), draw.tensor(labels.replace(labels[dim], "Z"))
    yield Sample([x, y], dim).lets_through(ANY, [0, 1])
    yield Sample((Slot((0,), "E"), draw.tensor("aZ")), dim=-1).lets_through(ANY, [1])


def _stack(draw: Draw) -> Samples:
    labels = draw.labels(most=2)
    count, dim = draw.choice([2, 3, 1]), draw.choice([len(labels), 0, -1])
    yield Sample([draw.tensor(labels)] * count, dim).lets_through(ANY, range(count))


def _pad(draw: Draw) -> Samples:
    draw.size("c", least=2)
    yield _moved(draw.tensor("aC"), draw.choice([(1, 2), (-1, 0, 0, 0)]))
    yield Sample(draw.tensor("Cb"), (0, 0, 0, 1), value=-100.0).lets_through("avg max min", [0])
    draw.size("d", least=1)
    yield _moved(draw.tensor("adC"), (1, 1), mode=draw.choice(["reflect", "replicate", "circular"]))


SAMPLES: dict[str, SampleFunction] = {
    "view reshape": _reshape,
    "view_as reshape_as": _reshape_as,
    "flatten": _flatten,
    "unflatten": _unflatten,
    "squeeze": _squeeze,
    "unsqueeze": _unsqueeze,
    "transpose swapaxes movedim": _two_dims,
    "permute": _permute,
    "t T": partial(_as_it_is, labels="ab"),
    "mT": partial(_as_it_is, labels="abc"),
    "expand broadcast_to": _expand,
    "expand_as": _expand_as,
    "repeat": _repeat,
    "tile": _tile,
    "repeat_interleave": _repeat_interleave,
    "narrow": _narrow,
    "select": _select,
    "unbind": _unbind,
    "split": _split,
    "chunk tensor_split": _cut,
    "cat concat": _cat,
    "stack": _stack,
    "pad": _pad,
}
