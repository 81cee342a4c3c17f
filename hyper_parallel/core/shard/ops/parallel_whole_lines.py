"""Ops that need some dimensions whole, and treat the others as a batch."""

from typing import Any

import torch

from hyper_parallel.core.layout import Layout
from hyper_parallel.core.shard.operands import Operand, operands_in
from hyper_parallel.core.shard.ops.function_rules import Verdict, rules
from hyper_parallel.core.shard.ops.labels import WHOLE, along, follow, whole_along
from hyper_parallel.core.shard.ops.pending import check_cast, linear, selects


def _softmax(input: Operand, dim: int, dtype: Any = None, _stacklevel: int = 3) -> Layout:
    return along(input, [input.dim(dim)])


def _cumsum(input: Operand, dim: int, *, dtype: Any = None) -> Layout:
    check_cast(input, dtype)
    return along(input, [input.dim(dim)], linear(input))


def _normalize(input: Operand, p: float = 2.0, dim: Any = 1, eps: float = 0.0) -> Layout:
    return along(input, input.dims(dim))


def _layer_norm(
    input: Operand, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: Any = None
) -> Layout:
    count = len(normalized_shape) if isinstance(normalized_shape, tuple | list) else 1
    labels = whole_along(input, range(input.ndim - count, input.ndim))
    affine = [(each, [WHOLE] * each.ndim) for each in operands_in([weight, bias])]
    return follow([(input, labels), *affine], labels)


def _rms_norm(input: Operand, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Layout:
    return _layer_norm(input, normalized_shape, weight)


def _argsort(input: Operand, dim: int = -1, descending: bool = False, *, stable: Any = False) -> Layout:
    return along(input, [input.dim(dim)])


def _sort(input: Operand, dim: int = -1, descending: bool = False, *, stable: Any = False) -> Verdict:
    return Verdict([_argsort(input, dim)] * 2)


def _topk(input: Operand, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Verdict:
    return _sort(input, dim)


def _flip(input: Operand, *more: Any, dims: Any = None) -> Layout:
    listed = dims if dims is not None else more[0] if len(more) == 1 else more
    return along(input, input.dims(listed) if listed not in ((), []) else (), selects(input))


def _roll(input: Operand, shifts: Any, dims: Any = None) -> Layout:
    return along(input, input.dims(dims), selects(input))


def _triangle(input: Operand, diagonal: int = 0) -> Layout:
    return along(input, input.dims([-2, -1]), selects(input))


RULES = [
    *rules(_softmax, "softmax log_softmax cumprod"),
    *rules(_cumsum, "cumsum"),
    *rules(_normalize, "normalize"),
    *rules(_layer_norm, "layer_norm", [torch.nn.functional]),
    *rules(_rms_norm, "rms_norm"),
    *rules(_argsort, "argsort"),
    *rules(_sort, "sort"),
    *rules(_topk, "topk"),
    *rules(_flip, "flip"),
    *rules(_roll, "roll"),
    *rules(_triangle, "tril triu"),
]
