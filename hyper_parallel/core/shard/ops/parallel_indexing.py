"""Square brackets, reading and writing. Positions count in the whole tensor, so what they index is whole."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hyper_parallel.core.layout import Layout, is_integer
from hyper_parallel.core.shard.errors import LayoutError
from hyper_parallel.core.shard.operands import Operand, operands_in
from hyper_parallel.core.shard.ops.function_rules import rules
from hyper_parallel.core.shard.ops.labels import WHOLE, Label, Labelled, aligned, follow, split_as
from hyper_parallel.core.shard.ops.pending import check_cast, linear, selects, widens


def _entries(input: Operand, index: Any) -> list[Any]:
    """One for each dimension, and None for each new one."""
    entries = list(index) if isinstance(index, tuple) else [index]
    for entry in entries:
        if isinstance(entry, Operand):
            if entry.dtype not in (torch.int32, torch.int64) or not entry.ndim:
                raise LayoutError(
                    f"{entry.name} is a mask or a scalar, so the result depends on values",
                    "use masked_fill or where for a mask, and a number for a scalar",
                )
        elif isinstance(entry, slice):
            if any(isinstance(bound, Tensor) for bound in (entry.start, entry.stop, entry.step)):
                raise LayoutError("a slice in index has a tensor as a bound", "pass a number")
        elif not (is_integer(entry) or entry is None or entry is ...):
            raise LayoutError(f"index holds {entry!r}", "use integers, slices, None, ... and integer tensors")
    missing = input.ndim - sum(entry is not None and entry is not ... for entry in entries)
    if missing < 0 or entries.count(...) > 1:
        raise IndexError(f"too many indices for a tensor of {input.ndim} dimensions")
    at = entries.index(...) if ... in entries else len(entries)
    return [*entries[:at], *[slice(None)] * missing, *entries[at + 1 :]]


def _indexed(input: Operand, index: Any, looked_up: Sequence[Label]) -> tuple[list[Label], list[Label]]:
    """The labels of the input and of the result, in which the index tensors' dimensions are `looked_up`."""
    labels: list[Label] = []
    result: list[Label] = []
    places = []
    for entry in _entries(input, index):
        if entry is None:
            result.append(WHOLE)
        elif isinstance(entry, slice):
            size = input.shape[len(labels)]
            keeps_all = entry.indices(size) == (0, size, 1)
            labels.append(len(labels) if keeps_all else WHOLE)
            result.append(labels[-1])
        else:
            labels.append(WHOLE)
            places += [len(result)] * isinstance(entry, Operand)
    # Index tensors that stand apart put their dimensions first.
    at = places[0] if len(set(places)) == 1 else 0
    return labels, [*result[:at], *looked_up, *result[at:]]


def _getitem(input: Operand, index: Any) -> Layout:
    tensors = list(operands_in(index))
    labels, result = _indexed(input, index, aligned(max((each.ndim for each in tensors), default=0)))
    return follow(
        [(input, labels), *((each, aligned(each.ndim)) for each in tensors)], result, selects(input)
    )


def _setitem(input: Operand, index: Any, value: Any, accumulate: bool = False) -> Layout:
    """Every replica must get every write, so the index tensors are whole too."""
    tensors = list(operands_in(index))
    labels, written = _indexed(input, index, [WHOLE] * max((each.ndim for each in tensors), default=0))
    inputs: list[Labelled] = [(input, labels), *((each, [WHOLE] * each.ndim) for each in tensors)]
    passages = linear(input, value) if accumulate else selects(input, value)
    if isinstance(value, Operand):
        spanned = [WHOLE] * value.ndim + written
        inputs.append((value, spanned[len(spanned) - value.ndim :]))
        check_cast(value, input.dtype)
        passages = passages if widens(value.dtype, input.dtype) else []
    return split_as(input, follow(inputs, labels, passages))


def _index_put(
    input: Operand, indices: Sequence[Operand], values: Operand, accumulate: bool = False
) -> Layout:
    return _setitem(input, tuple(indices), values, accumulate)


RULES = [
    *rules(_getitem, "__getitem__"),
    *rules(_setitem, "__setitem__"),
    *rules(_index_put, "index_put index_put_"),
]
