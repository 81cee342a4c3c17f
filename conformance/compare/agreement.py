"""Whether the ranks' tensors are a reference tensor: whole, in slices, or as parts of a sum."""

import enum
import itertools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from conformance.compare.bounds import Expected, largest
from conformance.compare.verdicts import likely_cause

# The most element pairs that a search for rows in any order may compare.
_SEARCH_LIMIT = 2 * 10**7


class Fit(enum.Enum):
    AGREES = enum.auto()
    PARTIAL = enum.auto()
    WRONG = enum.auto()
    UNKNOWN = enum.auto()


@dataclass(frozen=True)
class Agreement:
    """`details` word a misfit. `ranks_alike`: all ranks hold the same values, as after a reduction."""

    fit: Fit
    ranks: tuple[int, ...] = ()
    details: tuple[str, ...] = ()
    ranks_alike: bool = False


def agreement(
    by_rank: Mapping[int, Tensor],
    expected: Expected,
    defined: Tensor,
    teamings: Iterable[Sequence[Sequence[int]]],
) -> Agreement:
    """Judges the `defined` elements. Each teaming cuts the ranks into teams whose tensors may be a sum."""
    reference = expected.value.masked_fill(~defined, math.nan)
    found = {rank: _like(tensor.double(), reference) for rank, tensor in by_rank.items()}
    if any(tensor.shape == reference.shape for tensor in found.values()):
        found = {rank: _broadcast(tensor, reference) for rank, tensor in found.items()}
    wrong = _wrong_ranks(found, reference, expected.bound)
    if wrong is None:
        return Agreement(Fit.UNKNOWN)
    if not wrong:
        return Agreement(Fit.AGREES, tuple(found))
    first, *others = found.values()
    alike = all(
        other.shape == first.shape and other.nan_to_num().equal(first.nan_to_num()) for other in others
    )
    for teams in () if alike else teamings:  # equal parts are a wrong factor
        sums = _sums(found, teams)
        if sums and _wrong_ranks(sums, reference, expected.bound * len(teams[0])) == []:
            return Agreement(Fit.PARTIAL, tuple(found))
    return Agreement(Fit.WRONG, tuple(wrong), _details(found, expected, defined), alike)


def may_make_up(tensors: Collection[Tensor], reference: Tensor) -> bool:
    """By their shapes. A module of the port's own may work on something else, such as routed tokens."""
    shapes = [_like(tensor, reference).shape for tensor in tensors]
    return all(len(shape) == reference.ndim for shape in shapes) and all(
        0 < max(sizes) <= whole and sum(sizes) % whole == 0
        for whole, *sizes in zip(reference.shape, *shapes, strict=True)
    )


def _like(tensor: Tensor, reference: Tensor) -> Tensor:
    """Ports flatten the batch and the sequence, or the heads, as they please."""
    if tensor.ndim == reference.ndim or tensor.numel() != reference.numel():
        return tensor
    return tensor.reshape(reference.shape)


def _broadcast(tensor: Tensor, reference: Tensor) -> Tensor:
    """Beside a rank with all rows, one row is no slice: it stands for them all."""
    is_one_row = tensor.ndim == reference.ndim > 1 and tensor.shape == (1, *reference.shape[1:])
    return tensor.expand_as(reference) if is_one_row else tensor


def _sums(found: Mapping[int, Tensor], teams: Sequence[Sequence[int]]) -> dict[int, Tensor]:
    parts = {team[0]: [found[rank] for rank in team if rank in found] for team in teams}
    if any(len({part.shape for part in own}) != 1 for own in parts.values()):
        return {}
    return {rank: torch.stack(own).sum(0) for rank, own in parts.items()}


def _wrong_ranks(found: Mapping[int, Tensor], reference: Tensor, bound: float) -> list[int] | None:
    """None when the shapes allow no comparison."""
    covered, doubtful, wrong = reference.isnan(), [], []
    for rank, tensor in found.items():
        if tensor.shape == reference.shape:
            covered = torch.ones_like(covered)
            wrong += [] if _close(tensor, reference, bound).all() else [rank]
        elif tensor.numel():
            own = _covered_by_slice(tensor, reference, bound)
            if own is None:
                return None
            covered |= own
            doubtful += [rank] if own.sum() < tensor.numel() else []
    if not found:
        return None
    return wrong if covered.all() else doubtful or list(found)


def _close(tensor: Tensor, reference: Tensor, bound: float) -> Tensor:
    return ((tensor - reference).abs() <= bound) | (tensor == reference) | reference.isnan()


def _covered_by_slice(tensor: Tensor, reference: Tensor, bound: float) -> Tensor | None:
    """The elements that `tensor` holds: in any order along one dimension, and a chunk along others."""
    if tensor.ndim != reference.ndim:
        return None
    cut = [dim for dim in range(tensor.ndim) if tensor.shape[dim] != reference.shape[dim]]
    free, *chunked = cut
    if any(tensor.shape[dim] > reference.shape[dim] for dim in chunked):
        return None
    if tensor.numel() * reference.shape[free] > _SEARCH_LIMIT:
        if tensor.shape[free] > reference.shape[free]:
            return None
        free, chunked = -1, cut
    covered = torch.zeros_like(reference, dtype=torch.bool)
    for starts in itertools.product(
        *(chunk_starts(tensor.shape[dim], reference.shape[dim]) for dim in chunked)
    ):
        window, marks = reference, covered
        for dim, start in zip(chunked, starts, strict=True):
            window, marks = (whole.narrow(dim, start, tensor.shape[dim]) for whole in (window, marks))
        if free < 0:
            marks |= _close(tensor, window, bound).all()
        else:
            own, wanted = (each.movedim(free, 0).reshape(each.shape[free], -1) for each in (tensor, window))
            marks.movedim(free, 0)[_close(own, wanted[:, None], bound).all(2).any(1)] = True
    return covered


def chunk_starts(length: int, whole: int) -> set[int]:
    return {*range(0, whole - length, length), whole - length}


def _details(found: Mapping[int, Tensor], expected: Expected, defined: Tensor) -> tuple[str, ...]:
    if any(tensor.shape != expected.value.shape for tensor in found.values()):
        return ("the ranks' slices do not make up the reference's tensor",)
    compared = Expected(expected.value[defined], expected.dtype, expected.noise)
    parts = [(torch.arange(len(compared.value)), tensor[defined]) for tensor in found.values()]
    error = max(largest(values - compared.value) for _, values in parts)
    return expected.describe(error), *likely_cause(parts, compared, "values")
