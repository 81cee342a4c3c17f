"""Products. Splitting a contracted dimension leaves a pending sum, to which one rank adds any bias."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hyper_parallel.core.layout import Layout
from hyper_parallel.core.shard.errors import LayoutError, must_gather
from hyper_parallel.core.shard.operands import Operand, operands_in
from hyper_parallel.core.shard.ops.function_rules import Verdict, rules
from hyper_parallel.core.shard.ops.labels import Label, Labelled, aligned, follow
from hyper_parallel.core.shard.ops.pending import linear

# Integer labels, so that a bias broadcasts along them, and apart from those of the batch.
_ROWS, _COLUMNS = 0, 1


def _product(factors: Sequence[Labelled], output: Sequence[Label], bias: Operand | None = None) -> Layout:
    passages = [passage for factor, _ in factors for passage in linear(factor)]
    if bias is None:
        return follow(factors, output, passages)
    layout = follow([*factors, (bias, output[len(output) - bias.ndim :])], output, passages)
    product = follow(factors, output, passages)
    for dim in range(-bias.ndim, 0):
        if layout.splits[dim] != product.splits[dim]:
            raise must_gather(bias.name, dim, layout.splits[dim], "the product's is not")
    return layout


def _matmul_labels(left: Operand, right: Operand) -> tuple[list[Labelled], list[Label]]:
    rows, columns = [_ROWS] * (left.ndim > 1), [_COLUMNS] * (right.ndim > 1)
    factors: list[Labelled] = [
        (left, [*aligned(left.ndim - 2), *rows, "inner"]),
        (right, [*aligned(right.ndim - 2), "inner", *columns]),
    ]
    return factors, [*aligned(max(left.ndim, right.ndim) - 2), *rows, *columns]


def _matmul(input: Operand, other: Operand) -> Layout:
    return _product(*_matmul_labels(input, other))


def _mm(input: Operand, mat2: Operand) -> Layout:
    return _matmul(input, mat2)


def _rmatmul(input: Operand, other: Operand) -> Layout:
    return _matmul(other, input)


def _outer(input: Operand, vec2: Operand) -> Layout:
    return _product([(input, [_ROWS]), (vec2, [_COLUMNS])], [_ROWS, _COLUMNS])


def _linear(input: Operand, weight: Operand, bias: Operand | None = None) -> Verdict:
    batch, columns = aligned(input.ndim - 1), [_COLUMNS] * (weight.ndim > 1)
    layout = _product([(input, [*batch, "inner"]), (weight, [*columns, "inner"])], [*batch, *columns], bias)

    def without_bias(func: Callable[..., Tensor], input: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return func(input, weight, _zeros_in_graph(bias))

    return Verdict(layout, without_bias if bias and not _adds_bias(layout, bias) else None)


def _addmm(input: Operand, mat1: Operand, mat2: Operand, *, beta: float = 1, alpha: float = 1) -> Verdict:
    layout = _product(*_matmul_labels(mat1, mat2), bias=input)

    def without_bias(func: Callable[..., Tensor], input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return func(_zeros_in_graph(input), *args, **kwargs)

    return Verdict(layout, None if _adds_bias(layout, input) else without_bias)


def _adds_bias(layout: Layout, bias: Operand) -> bool:
    return not any(at and op == "sum" for at, op in zip(bias.coordinate, layout.partial, strict=True))


def _zeros_in_graph(bias: Tensor) -> Tensor:
    """So that every rank has a part of the bias's gradient. A product with 0 would keep an infinity."""
    return torch.where(torch.zeros_like(bias, dtype=torch.bool), bias, 0)


def _einsum(equation: str, *operands: Any) -> Layout:
    if not isinstance(equation, str):
        raise LayoutError("the subscripts are given as lists", "write them as an equation")
    factors = list(operands_in(operands))
    left, arrow, right = equation.replace(" ", "").replace("...", ".").partition("->")
    terms = left.split(",")
    if len(terms) != len(factors):
        raise LayoutError(f"equation={equation!r} has {len(terms)} terms for {len(factors)} operands")
    if not arrow:
        right = "." + "".join(sorted(each for each in left if each.isalpha() and left.count(each) == 1))
    widths = [
        each.ndim - len(term) + 1 if "." in term else 0 for each, term in zip(factors, terms, strict=True)
    ]
    labels = [_subscripts(term, width) for term, width in zip(terms, widths, strict=True)]
    return _product(list(zip(factors, labels, strict=True)), _subscripts(right, max(widths)))


def _subscripts(term: str, ellipsis_width: int) -> list[Label]:
    return [label for each in term for label in (aligned(ellipsis_width) if each == "." else [ord(each)])]


RULES = [
    *rules(_linear, "linear"),
    *rules(_matmul, "matmul"),
    *rules(_mm, "mm bmm mv dot"),
    *rules(_rmatmul, "__rmatmul__"),
    *rules(_outer, "outer"),
    *rules(_addmm, "addmm baddbmm"),
    *rules(_einsum, "einsum"),
]
