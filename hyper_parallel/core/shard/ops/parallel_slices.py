"""Ops that cut tensors apart, join them or pad them. The dimension concerned must be whole."""

import functools
from collections.abc import Sequence
from typing import Any

from hyper_parallel.core.layout import Layout
from hyper_parallel.core.shard.errors import LayoutError
from hyper_parallel.core.shard.operands import Operand, normalize_dim, operands_in
from hyper_parallel.core.shard.ops.function_rules import FunctionRule, Verdict, rules, unless_empty
from hyper_parallel.core.shard.ops.labels import WHOLE, Label, along, follow, whole_along
from hyper_parallel.core.shard.ops.pending import selects


def _check_numbers(*values: Any) -> None:
    if tensor := next(operands_in(values), None):
        raise LayoutError(f"{tensor.name} is a tensor", "pass a number")


def _narrow(input: Operand, dim: int, start: int, length: int) -> Layout:
    _check_numbers(start, length)
    return along(input, [input.dim(dim)], selects(input))


def _select(input: Operand, dim: int, index: int) -> Layout:
    _check_numbers(index)
    labels = whole_along(input, [input.dim(dim)])
    return follow([(input, labels)], [label for label in labels if label is not WHOLE], selects(input))


def _unbind(input: Operand, dim: int = 0) -> Verdict:
    return Verdict([_select(input, dim, 0)] * input.shape[dim])


def _split_by(method: str, input: Operand, pieces: Any = None, dim: int = 0, **named: Any) -> Verdict:
    """The pieces go by another name in each op."""
    if "axis" in named:  # torch takes it for dim
        dim = named.pop("axis")
    pieces = next(iter(named.values()), pieces)
    _check_numbers(pieces)
    layout = along(input, [input.dim(dim)], selects(input))
    return Verdict([layout] * len(getattr(input.meta(), method)(pieces, dim)))


def _cat(tensors: Sequence[Operand], dim: int = 0) -> Layout:
    # Beside tensors of more dimensions, torch skips an empty vector, which is how caches begin.
    are_vectors = all(each.ndim == 1 for each in tensors)
    joined = [each for each in tensors if are_vectors or each.shape != (0,)]
    labels = _exact(joined[0].ndim)
    labels[joined[0].dim(dim)] = WHOLE
    inputs = [(each, labels if each in joined else [WHOLE]) for each in tensors]
    return follow(inputs, labels, selects(*joined))


def _stack(tensors: Sequence[Operand], dim: int = 0) -> Layout:
    labels, output = _exact(tensors[0].ndim), _exact(tensors[0].ndim)
    output.insert(normalize_dim(dim, len(labels) + 1), WHOLE)
    return follow([(each, labels) for each in tensors], output, selects(*tensors))


def _exact(ndim: int) -> list[Label]:
    return [f"dimension {dim}" for dim in range(ndim)]


def _pad(input: Operand, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Verdict:
    shape = list(input.shape)
    padded = {input.dim(-1 - number // 2) for number, amount in enumerate(pad) if amount}
    for number, amount in enumerate(pad):
        shape[-1 - number // 2] += amount
    layout = along(input, padded, selects(input, value or 0))
    return Verdict(layout, unless_empty(input.own_shape_of(layout, [max(size, 0) for size in shape])))


RULES = [
    *rules(_narrow, "narrow"),
    *rules(_select, "select"),
    *rules(_unbind, "unbind"),
    *(FunctionRule(name, functools.partial(_split_by, name)) for name in ("split", "chunk", "tensor_split")),
    *rules(_cat, "cat concat"),
    *rules(_stack, "stack"),
    *rules(_pad, "pad"),
]
