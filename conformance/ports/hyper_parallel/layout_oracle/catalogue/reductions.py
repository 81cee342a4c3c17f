"""Samples for ops that reduce a dimension or work along one."""

from functools import partial
from typing import Any

import torch

from conformance.ports.hyper_parallel.layout_oracle.catalogue.common import ANY, LINEAR, Samples, a_dim
from conformance.ports.hyper_parallel.layout_oracle.samples import Draw, Sample, SampleFunction, Values


def _reduction(
    draw: Draw, splits: bool, passes: str = "", values: Values = "signed", least: int = 0, lists: bool = True
) -> Samples:
    """`splits`: a reduced dimension may be split."""
    for label in "abc":
        draw.size(label, least)
    labels, dim = a_dim(draw)
    case, keepdim = str.lower if splits else str, draw.choice([False, True])
    yield Sample(draw.tensor(case(labels), values), dim, keepdim=keepdim).lets_through(passes, [0])
    yield Sample(draw.tensor(case(draw.labels().upper()), values)).lets_through(passes, [0])
    if lists:
        yield Sample(draw.tensor(case("AbC"), values), dim=(0, -1), keepdim=not keepdim).lets_through(
            passes, [0]
        )


def _sum(draw: Draw) -> Samples:
    yield from _reduction(draw, splits=True, passes=LINEAR)
    yield Sample(draw.tensor("ab"), 0, dtype=torch.int64).without_gradients()
    yield Sample(draw.tensor("ab", "bool"), 0)
    yield Sample(draw.tensor("Ab", "coarse"), 0, dtype=torch.bool).without_gradients()


def _extreme(draw: Draw, name: str) -> Samples:
    yield from _reduction(draw, splits=True, passes=name, least=1)
    yield Sample(draw.tensor("ab", draw.choice(["integer", "bool"])), 1)
    yield Sample(draw.tensor("ab", "lone nan"), 1).lets_through(name, [0]).without_gradients()


def _max_or_min(draw: Draw, name: str) -> Samples:
    for label in "abc":
        draw.size(label, least=1)
    labels, dim = a_dim(draw)
    yield Sample(draw.tensor(labels), dim, keepdim=draw.choice([False, True]))
    yield Sample(draw.tensor(draw.labels())).lets_through(name, [0])
    yield Sample(draw.tensor("ab"), draw.tensor("b")).lets_through(name, [0, 1])


def _count_nonzero(draw: Draw) -> Samples:
    yield Sample(draw.tensor("ab", "coarse"), draw.choice([0, -1, None]))


def _logsumexp(draw: Draw) -> Samples:
    labels, dim = a_dim(draw)
    yield Sample(draw.tensor(labels), dim, keepdim=draw.choice([False, True]))


def _var(draw: Draw) -> Samples:
    draw.size("a", least=2)
    draw.size("c", least=2)
    yield Sample(draw.tensor("Ab"), 0, keepdim=draw.choice([False, True]))
    yield Sample(draw.tensor("AbC"), dim=(0, 2), correction=0)
    yield Sample(draw.tensor("AC"), False)


def _norm(draw: Draw) -> Samples:
    labels, dim = a_dim(draw)
    yield Sample(draw.tensor(labels), draw.choice([2, 3, float("inf")]), dim, draw.choice([False, True]))
    yield Sample(draw.tensor(labels.lower()), 1, dim)
    yield Sample(draw.tensor(labels.upper()))


def _any_norm(draw: Draw) -> Samples:
    yield from _norm(draw)
    draw.size("m", least=1)
    draw.size("n", least=1)
    for of_matrices in (
        Sample(draw.tensor("MN"), 1),
        Sample(draw.tensor("MaN"), draw.choice([1, "fro", -1, float("inf")]), (0, 2), keepdim=True),
    ):
        yield of_matrices.only_for("linalg")
    yield Sample(draw.tensor("m"), ord=1).only_for("linalg")


def _along(draw: Draw, passes: str = "", **options: Any) -> Samples:
    labels, dim = a_dim(draw)
    yield Sample(draw.tensor(labels), dim=dim, **draw.choice([{}, options])).lets_through(passes, [0])


def _topk(draw: Draw) -> Samples:
    labels, dim = a_dim(draw)
    k = draw.choice([min(2, draw.size(labels[dim])), 1, draw.size(labels[dim]), 0])
    yield Sample(draw.tensor(labels), k, dim, largest=draw.choice([True, False]))


def _flip(draw: Draw) -> Samples:
    labels, dim = a_dim(draw)
    yield Sample(draw.tensor(labels), [dim]).lets_through(ANY, [0])


def _roll(draw: Draw) -> Samples:
    labels, dim = a_dim(draw)
    yield Sample(draw.tensor(labels), draw.choice([1, -2]), dim).lets_through(ANY, [0])
    yield Sample(draw.tensor("AB"), 1).lets_through(ANY, [0])


def _triangle(draw: Draw) -> Samples:
    yield Sample(draw.tensor(draw.choice(["aBC", "BC"])), draw.choice([0, 1, -1])).lets_through(ANY, [0])


SAMPLES: dict[str, SampleFunction] = {
    "sum": _sum,
    "mean": partial(_reduction, splits=True, passes=LINEAR),
    "amax": partial(_extreme, name="max"),
    "amin": partial(_extreme, name="min"),
    "max": partial(_max_or_min, name="max"),
    "min": partial(_max_or_min, name="min"),
    "any": partial(_reduction, splits=True, values="bool", passes="max"),
    "all": partial(_reduction, splits=True, values="bool", passes="min"),
    "count_nonzero": _count_nonzero,
    "argmax argmin prod": partial(_reduction, splits=False, least=1, lists=False),
    "logsumexp": _logsumexp,
    "var std": _var,
    "norm": _any_norm,
    "vector_norm": _norm,
    "softmax log_softmax cumprod": partial(_along, dtype=torch.float64),
    "cumsum": partial(_along, passes=LINEAR),
    "normalize": partial(_along, p=1),
    "sort argsort": partial(_along, descending=True, stable=True),
    "topk": _topk,
    "flip": _flip,
    "roll": _roll,
    "tril triu": _triangle,
}
