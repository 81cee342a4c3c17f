"""Samples for matrix products."""

from functools import partial

import torch

from conformance.ports.hyper_parallel.layout_oracle.catalogue.common import LINEAR, Samples, broadcast_from
from conformance.ports.hyper_parallel.layout_oracle.samples import Draw, Sample, SampleFunction

_EQUATIONS = {
    "bmi,bin->bmn": ("bmi", "bin"),
    "ij,jk": ("ij", "jk"),
    "...i, ...i -> ...": ("abi", "bi"),
    "ii->i": ("II",),
    "ab,c->ca": ("ab", "c"),
    "i,ij,j->": ("i", "ij", "j"),
}


def _factors(draw: Draw, labels: tuple[str, ...]) -> Samples:
    yield Sample(*map(draw.tensor, labels)).lets_through(LINEAR, [0], [1])


def _linear(draw: Draw) -> Samples:
    x, weight = draw.tensor(draw.choice(["ai", "i", "abi"])), draw.tensor("oi")
    yield Sample(x, weight, draw.tensor("o")).lets_through(LINEAR, [0], [1])
    yield Sample(x, weight).lets_through(LINEAR, [0], [1])
    factors = (draw.tensor(labels, "cancelling float32") for labels in ("ai", "oi"))
    yield Sample(*factors).under_autocast(torch.bfloat16).without_gradients()


def _matmul(draw: Draw) -> Samples:
    batch = draw.labels(most=2)[:1] + draw.choice(["", "c"])
    yield from _factors(draw, (broadcast_from(draw, batch) + "mi", broadcast_from(draw, batch) + "in"))
    yield from _factors(draw, draw.choice([("ami", "i"), ("i", "ain"), ("i", "i")]))


def _addmm(draw: Draw, batch: str) -> Samples:
    factors = draw.tensor(batch + "mi"), draw.tensor(batch + "in")
    bias = draw.tensor(broadcast_from(draw, batch + "mn"))
    yield Sample(bias, *factors, beta=draw.choice([-2, 1]), alpha=3).lets_through(LINEAR, [1], [2])


def _einsum(draw: Draw) -> Samples:
    for equation, labels in _EQUATIONS.items():
        each_alone = [[number] for number in range(len(labels))]
        yield Sample(equation, *map(draw.tensor, labels)).lets_through(LINEAR, *each_alone)


SAMPLES: dict[str, SampleFunction] = {
    "linear": _linear,
    "matmul": _matmul,
    "__rmatmul__": partial(_factors, labels=("in", "mi")),
    "mm": partial(_factors, labels=("mi", "in")),
    "bmm": partial(_factors, labels=("bmi", "bin")),
    "mv": partial(_factors, labels=("mi", "i")),
    "dot": partial(_factors, labels=("i", "i")),
    "outer": partial(_factors, labels=("m", "n")),
    "addmm": partial(_addmm, batch=""),
    "baddbmm": partial(_addmm, batch="b"),
    "einsum": _einsum,
}
