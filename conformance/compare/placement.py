"""Finds by value where a rank's piece of an activation lies in the reference's whole tensor."""

import itertools
import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from conformance.compare.agreement import chunk_starts
from conformance.compare.bounds import largest

# Far above float32's rounding, and far below bfloat16's: it tells which element is which, and judges nothing.
_TOLERANCE = math.sqrt(torch.finfo(torch.float32).eps)
# Of the 2-norm. bfloat16 stays far below it, and another chunk or a part of a sum lies far above.
_ROUGH_TOLERANCE = 0.1


class Placement(NamedTuple):
    """The elements at the flat indices `local`, of a tensor of `shape`, are the whole one's at `whole`."""

    shape: torch.Size
    local: Tensor
    whole: Tensor


def placements(by_rank: Mapping[int, Tensor], reference: Tensor) -> dict[int, Placement]:
    """Empty unless the pieces make up all of it. Parts of a sum don't, nor do rescaled values."""
    return _if_complete({rank: _placement(tensor, reference) for rank, tensor in by_rank.items()}, reference)


def rough_placements(by_rank: Mapping[int, Tensor], reference: Tensor) -> dict[int, Placement]:
    """For pieces in bfloat16, in which single elements can't be told apart. Only chunks are found."""
    return _if_complete(
        {rank: _nearest_chunk(tensor, reference) for rank, tensor in by_rank.items()}, reference
    )


def _if_complete(by_rank: Mapping[int, Placement | None], reference: Tensor) -> dict[int, Placement]:
    found = {rank: own for rank, own in by_rank.items() if own}
    covered = torch.zeros(reference.numel(), dtype=torch.bool)
    for own in found.values():
        covered[own.whole] = True
    return found if covered.all() else {}


def _placement(tensor: Tensor, reference: Tensor) -> Placement | None:
    shape, tolerance = tensor.shape, _TOLERANCE * largest(reference)
    tensor, reference = tensor.double(), reference.double()
    if tensor.numel() == reference.numel():
        tensor = tensor.reshape(reference.shape)
    if tensor.ndim != reference.ndim or not tensor.numel() or not reference.numel() or math.isinf(tolerance):
        return None
    local, whole = (torch.arange(each.numel()).view(each.shape) for each in (tensor, reference))
    cut = [dim for dim in range(tensor.ndim) if tensor.shape[dim] != reference.shape[dim]]
    nearest = torch.unravel_index(_nearest(tensor, reference), reference.shape) if cut else ()
    for dim in cut:  # each slice goes where most of its elements point
        whole = whole.index_select(dim, _by_slice(nearest[dim], dim).mode().values)
    is_close = (tensor - reference.flatten()[whole]).abs() <= tolerance
    for dim in cut:  # a slice of padding has no place
        shares = _by_slice(is_close, dim).double().mean(1)
        real = (shares > shares.max() / 2).nonzero()[:, 0]
        local, whole, is_close = (each.index_select(dim, real) for each in (local, whole, is_close))
    return Placement(shape, local.flatten(), whole.flatten()) if is_close.numel() and is_close.all() else None


def _nearest_chunk(tensor: Tensor, reference: Tensor) -> Placement | None:
    shape, tensor, reference = tensor.shape, tensor.double(), reference.double()
    if tensor.ndim != reference.ndim and tensor.numel() == reference.numel():
        tensor = tensor.reshape(reference.shape)
    if (
        tensor.ndim != reference.ndim
        or not tensor.numel()
        or any(map(int.__gt__, tensor.shape, reference.shape))
    ):
        return None
    indices = torch.arange(reference.numel()).view(reference.shape)
    for starts in itertools.product(*map(chunk_starts, tensor.shape, reference.shape)):
        box = tuple(slice(start, start + size) for start, size in zip(starts, tensor.shape, strict=True))
        if (tensor - reference[box]).norm() <= _ROUGH_TOLERANCE * reference[box].norm():
            return Placement(shape, torch.arange(tensor.numel()), indices[box].flatten())
    return None


def _nearest(tensor: Tensor, reference: Tensor) -> Tensor:
    """For each element, the flat index of the reference's that is closest in value."""
    values, order = reference.flatten().sort()
    return order[torch.searchsorted((values[1:] + values[:-1]) / 2, tensor.contiguous())]


def _by_slice(tensor: Tensor, dim: int) -> Tensor:
    return tensor.movedim(dim, 0).reshape(tensor.shape[dim], -1)
