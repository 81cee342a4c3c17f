"""Ops that reduce dimensions. A split one leaves a reduction pending, where one can stand for the op."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hyper_parallel.core.layout import Layout
from hyper_parallel.core.shard.arguments import Args, Kwargs
from hyper_parallel.core.shard.operands import Operand
from hyper_parallel.core.shard.ops.function_rules import FunctionRule, Verdict, rules
from hyper_parallel.core.shard.ops.labels import WHOLE, aligned, follow, whole_along
from hyper_parallel.core.shard.ops.parallel_elementwise import maximum, minimum
from hyper_parallel.core.shard.ops.pending import Passage, check_cast, linear


def reduced(
    input: Operand, dim: Any, keepdim: bool, leaves: str | None = None, passages: Sequence[Passage] = ()
) -> Layout:
    """With no reduction to leave pending, the dimensions must be whole."""
    dims = input.dims(dim)
    output = [label for label in whole_along(input, dims) if keepdim or label is not WHOLE]
    labels = aligned(input.ndim) if leaves else whole_along(input, dims)
    return follow([(input, labels)], output, passages, leaves or "sum")


def _sum(input: Operand, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Layout:
    # Parts that are bool would be added with `or`.
    leaves = None if dtype == torch.bool else "sum"
    check_cast(input, dtype)
    return reduced(input, dim, keepdim, leaves, linear(input))


def _mean(input: Operand, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Verdict:
    """Each rank divides its sum by the whole count. An average of the ranks' means needs even shards."""
    layout, dims = _sum(input, dim, keepdim, dtype=dtype), sorted(input.dims(dim))
    if not any(map(input.axes_on, dims)):
        return Verdict(layout)
    count, result_dtype = math.prod(input.shape[each] for each in dims), dtype or input.dtype

    def share(func: Callable[..., Tensor], input: Tensor, *_: Any, **__: Any) -> Tensor:
        total = input.sum(dims, keepdim, dtype=torch.promote_types(result_dtype, torch.float32))
        return (total / count).to(result_dtype)

    return Verdict(layout, share)


def _count_nonzero(input: Operand, dim: Any = None) -> Layout:
    return reduced(input, dim, False, "sum")


def _extreme(reduction: str, input: Operand, dim: Any = None, keepdim: bool = False) -> Verdict:
    layout, dims = reduced(input, dim, keepdim, reduction, [Passage(reduction, (input,))]), input.dims(dim)
    if not any(input.axes_on(each) and not input.own_range(each) for each in dims):
        return Verdict(layout)
    dtype = input.dtype
    if dtype == torch.bool:
        bounds: tuple[float, float] = (False, True)
    else:
        bounds = (
            (-math.inf, math.inf)
            if dtype.is_floating_point
            else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        )

    def never_wins(func: Callable[..., Tensor], input: Tensor, *_: Any, **__: Any) -> Tensor:
        # From a sum, so that it is in the graph on this rank as on the others.
        return input.sum(sorted(dims), keepdim).to(dtype).fill_(bounds[reduction == "min"])

    return Verdict(layout, never_wins)


def _max_or_min(
    reduction: str, input: Operand, dim: Any = None, keepdim: bool = False, *, other: Any = None
) -> Layout | Verdict:
    if isinstance(second := dim if other is None else other, Operand):
        return (maximum if reduction == "max" else minimum)(input, replace(second, name="other"))
    if dim is None:
        return _extreme(reduction, input)
    # A shard's indices are no parts of the whole's.
    return Verdict([reduced(input, dim, keepdim)] * 2)


def _any_or_all(reduction: str, input: Operand, dim: Any = None, keepdim: bool = False) -> Layout:
    if isinstance(dim, tuple | list) and not dim:  # here, that means none of them
        return follow([(input, aligned(input.ndim))], aligned(input.ndim))
    passages = [Passage(reduction, (input,))] if input.dtype == torch.bool else []
    return reduced(input, dim, keepdim, reduction, passages)


def _needs_whole(input: Operand, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Layout:
    return reduced(input, dim, keepdim)


def _var(
    input: Operand, dim: Any = None, unbiased: Any = True, keepdim: bool = False, *, correction: Any = 1
) -> Layout:
    # var(x, False) is var(x, unbiased=False).
    return reduced(input, None if isinstance(dim, bool) else dim, keepdim)


def _norm(input: Operand, p: Any = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Layout:
    return reduced(input, dim, keepdim, "sum" if p == 1 else None)


def _vector_norm(
    input: Operand, ord: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Layout:
    return _norm(input, ord, dim, keepdim)


def _linalg_norm(
    input: Operand, ord: Any = None, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Layout:
    # Over two dimensions, the 1-norm is a matrix's: the largest of the columns' sums.
    return _norm(input, ord if len(input.dims(dim)) == 1 else None, dim, keepdim)


class _Norm(FunctionRule):
    def run_on_meta(self, func: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        """The order changes no shape, and on meta tensors an infinite one rejects some empty inputs."""
        orders = {name: 1 for name in ("p", "ord") if kwargs.get(name) in (math.inf, -math.inf)}
        finite = [1 if isinstance(arg, float) and math.isinf(arg) else arg for arg in args]
        return super().run_on_meta(func, tuple(finite), kwargs | orders)


RULES = [
    *rules(_sum, "sum"),
    *rules(_mean, "mean"),
    *rules(_count_nonzero, "count_nonzero"),
    *rules(functools.partial(_extreme, "max"), "amax"),
    *rules(functools.partial(_extreme, "min"), "amin"),
    *rules(functools.partial(_max_or_min, "max"), "max"),
    *rules(functools.partial(_max_or_min, "min"), "min"),
    *rules(functools.partial(_any_or_all, "max"), "any"),
    *rules(functools.partial(_any_or_all, "min"), "all"),
    *rules(_needs_whole, "argmax argmin logsumexp prod"),
    *rules(_var, "var std"),
    _Norm("norm", _norm),
    _Norm("norm", _linalg_norm, [torch.linalg]),
    _Norm("vector_norm", _vector_norm, [torch.linalg]),
]
