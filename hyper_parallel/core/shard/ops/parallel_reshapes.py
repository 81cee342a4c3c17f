"""Ops that rearrange or repeat dimensions."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hyper_parallel.core.layout import Layout
from hyper_parallel.core.shard.errors import LayoutError, must_gather
from hyper_parallel.core.shard.operands import Operand, normalize_dim, operands_in
from hyper_parallel.core.shard.ops.function_rules import FunctionRule, Verdict, rules
from hyper_parallel.core.shard.ops.labels import (
    WHOLE,
    Label,
    aligned,
    along,
    broadcast,
    follow,
    split_as,
    whole_along,
)
from hyper_parallel.core.shard.ops.pending import selects


def _reshaped(input: Operand, shape: Sequence[int]) -> Verdict:
    """A split survives where a new dimension cuts the flat tensor at just the same places."""
    labels: list[Label] = [WHOLE] * len(shape)
    for dim, label in enumerate(aligned(input.ndim)):
        if input.axes_on(dim):
            free = [new for new in range(len(shape)) if labels[new] is WHOLE]
            # A dimension of size 1 also fits where the first rank has everything, but leads nowhere.
            free.sort(key=lambda new: (shape[new] == 1) != (input.shape[dim] == 1))
            new = next((new for new in free if _cuts_alike(input, dim, shape, new)), None)
            if new is None:
                why = f"no dimension of the shape {tuple(shape)} is cut where {input.shape} is"
                raise must_gather(input.name, dim, input.axes_on(dim), why)
            labels[new] = label
    layout = follow([(input, aligned(input.ndim))], labels, selects(input))
    own_shape = input.own_shape_of(layout, shape)
    return Verdict(layout, lambda func, input, *_, **__: input.reshape(own_shape))


def _cuts_alike(input: Operand, dim: int, shape: Sequence[int], new: int) -> bool:
    if 0 in shape:
        return True
    old_step, new_step = math.prod(input.shape[dim + 1 :]), math.prod(shape[new + 1 :])
    old_lengths = [len(shard) * old_step for shard in input.shards(dim)]
    return old_lengths == [len(shard) * new_step for shard in input.layout.shard_ranges(dim, shape[new])]


def _reshape_by(method: str, input: Operand, *arguments: Any, **options: Any) -> Verdict:
    if any(isinstance(each, torch.dtype) for each in (*arguments, *options.values())):
        raise LayoutError("input is viewed as another dtype", "call it on to_local()")
    if any(operands_in([arguments, options])):
        raise LayoutError("a size is a tensor", "pass a number")
    return _reshaped(input, getattr(input.meta(), method)(*arguments, **options).shape)


def _reshape_as(input: Operand, other: Operand) -> Verdict:
    return _reshaped(input, other.shape)


def _unsqueeze(input: Operand, dim: int) -> Layout:
    labels = aligned(input.ndim)
    labels.insert(normalize_dim(dim, input.ndim + 1), WHOLE)
    return follow([(input, aligned(input.ndim))], labels, selects(input))


def _squeeze(input: Operand, *more: Any, dim: Any = None) -> Verdict:
    """A shard of size 1 is not squeezed unless the whole is."""
    listed = dim if dim is not None else more[0] if len(more) == 1 else more or None
    asked = input.dims(listed) if listed not in ((), []) else set()
    dims = tuple(each for each in range(input.ndim) if each in asked and input.shape[each] == 1)
    labels = whole_along(input, dims)
    layout = follow([(input, labels)], [label for label in labels if label is not WHOLE], selects(input))
    return Verdict(layout, lambda func, input, *_, **__: input.squeeze(dims))


def _permute_by(method: str, input: Operand, *arguments: Any, **options: Any) -> Layout:
    """Sizes that all differ show where each dimension goes."""
    found = getattr(torch.empty(tuple(range(input.ndim)), device="meta"), method)
    moved = found if isinstance(found, Tensor) else found(*arguments, **options)
    return follow([(input, range(input.ndim))], moved.shape, selects(input))


def _sizes(given: tuple[Any, ...], options: dict[str, Any]) -> Sequence[int]:
    given = (*given, *options.values())
    return given[0] if len(given) == 1 and isinstance(given[0], tuple | list) else given


def _expand(input: Operand, *size: Any, **options: Any) -> Verdict:
    sizes = _sizes(size, options)
    shape = input.meta().expand(sizes).shape
    added = len(shape) - input.ndim
    labels = whole_along(input, [dim for dim, old in enumerate(input.shape) if old != shape[added + dim]])
    layout = follow([(input, labels)], [WHOLE] * added + labels, selects(input))
    own_shape = input.own_shape_of(layout, shape)
    return Verdict(layout, lambda func, input, *_, **__: input.expand(own_shape))


def _expand_as(input: Operand, other: Operand) -> Layout:
    return split_as(other, broadcast([input, other.without_values()], selects(input)))


def _repeat(input: Operand, *repeats: Any, **options: Any) -> Layout:
    counts = [*_sizes(repeats, options)]
    counts[:0] = [1] * (input.ndim - len(counts))
    added = len(counts) - input.ndim
    labels = whole_along(input, [dim for dim in range(input.ndim) if counts[added + dim] != 1])
    return follow([(input, labels)], [WHOLE] * added + labels, selects(input))


def _repeat_interleave(
    input: Operand, repeats: Any, dim: int | None = None, *, output_size: int | None = None
) -> Layout | Verdict:
    if isinstance(repeats, Operand):
        raise LayoutError("repeats is a tensor, so the result's shape depends on values", "pass a number")
    if dim is None or not input.ndim:
        return follow([(input, [WHOLE] * input.ndim)], [WHOLE], selects(input))
    dim = input.dim(dim)
    grown = input.layout.shard_ranges(dim, input.shape[dim] * repeats)
    if [len(shard) * repeats for shard in input.shards(dim)] != list(map(len, grown)):
        why = f"{input.shape[dim]} x {repeats} would be cut at other places"
        raise must_gather(input.name, dim, input.axes_on(dim), why)

    def repeated(func: Callable[..., Tensor], input: Tensor, *_: Any, **__: Any) -> Tensor:
        return input.repeat_interleave(repeats, dim)

    return Verdict(along(input, (), selects(input)), repeated)


_RESHAPES = {"view": "reshape", "reshape": "reshape", "flatten": "flatten", "unflatten": "unflatten"}
_PERMUTATIONS = ("transpose", "swapaxes", "permute", "movedim", "t", "T", "mT")

RULES = [
    *(FunctionRule(name, functools.partial(_reshape_by, method)) for name, method in _RESHAPES.items()),
    *rules(_reshape_as, "view_as reshape_as"),
    *rules(_unsqueeze, "unsqueeze"),
    *rules(_squeeze, "squeeze"),
    *(FunctionRule(name, functools.partial(_permute_by, name)) for name in _PERMUTATIONS),
    *rules(_expand, "expand broadcast_to"),
    *rules(_expand_as, "expand_as"),
    *rules(_repeat, "repeat tile"),
    *rules(_repeat_interleave, "repeat_interleave"),
]
