"""Finds by value which reference element each element of a port's weights is.

The reference's elements are numbered, and the port is built with the numbers for weights. Whatever it
renames, fuses, transposes or pads, its weights then say where they came from. A dtype too narrow for the
numbers takes one build for each digit.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from conformance.findings import name_ranks

UNKNOWN = -1


@dataclass
class Piece:
    """The elements of one rank's tensor that come from one reference weight."""

    rank: int
    local_name: str
    local_mask: Tensor
    reference_name: str
    reference_index: Tensor

    def of_local(self, tensor: Tensor) -> Tensor:
        is_all = tensor.numel() == len(self.local_mask) == len(self.reference_index)
        return tensor.flatten() if is_all else tensor.flatten()[self.local_mask]

    def of_reference(self, tensor: Tensor) -> Tensor:
        return tensor.flatten().index_select(0, self.reference_index)


@dataclass(frozen=True)
class Numbering:
    """`rounded`: the digits come back from a scaling and its inverse, a few roundings off."""

    dtype: torch.dtype
    rounded: bool = False

    @property
    def _base(self) -> int:
        """Whole numbers up to 2 / eps are exact in the dtype."""
        return round(2 / torch.finfo(self.dtype).eps) // (16 if self.rounded else 1)

    def digit_count(self, elements: int) -> int:
        return max(1, math.ceil(math.log(elements, self._base)))

    @torch.no_grad()
    def write_digit(self, weights: Mapping[str, Tensor], place: int) -> None:
        """Overwrites each element with a digit of its number, plus 1: zero is left to padding."""
        start = 0
        for weight in weights.values():
            numbers = torch.arange(start, start + weight.numel()).view(weight.shape)
            start += weight.numel()
            is_one_digit = place == 0 and start <= self._base
            weight.copy_((numbers if is_one_digit else numbers // self._base**place % self._base) + 1)

    def read(self, digits: Sequence[Tensor]) -> Tensor:
        """A flat tensor of each element's number, or UNKNOWN."""
        numbers = torch.zeros(digits[0].numel(), dtype=torch.long)
        known = torch.ones_like(numbers, dtype=torch.bool)
        for place, marks in enumerate(digit.flatten().double().round() for digit in digits):
            known &= (marks >= 1) & (marks <= self._base)
            numbers += (marks.long() - 1) * self._base**place
        return numbers.masked_fill_(~known, UNKNOWN)


def find_pieces(
    rank: int,
    name: str,
    values: Tensor,
    numbers: Tensor,
    reference: Mapping[str, Tensor],
    rounded: bool = False,
) -> Iterator[Piece]:
    """The pieces of one local tensor. An element counts only if its real value is the reference's too."""
    if not numbers.numel():
        return
    lowest, highest = map(int, numbers.aminmax())
    # The usual case is quick: a tensor with no padding, all of it from one weight, and right.
    is_padded = lowest == UNKNOWN
    if is_padded:
        lowest = int(numbers.masked_fill(numbers == UNKNOWN, highest).min())
    stops = accumulate(weight.numel() for weight in reference.values())
    for (reference_name, weight), stop in zip(reference.items(), stops, strict=True):
        start = stop - weight.numel()
        if stop <= lowest or start > highest:
            continue
        if is_padded or lowest < start or highest >= stop:
            mask = (numbers >= start) & (numbers < stop)
            index, found = numbers[mask] - start, values.flatten()[mask]
        else:
            mask = torch.ones_like(numbers, dtype=torch.bool)
            index, found = numbers - start, values.flatten()
        wanted = weight.detach().flatten().index_select(0, index)
        slack = 4 * torch.finfo(weight.dtype).eps
        same = (found - wanted).abs() <= slack * wanted.abs() if rounded else found == wanted
        if not same.all():
            mask[mask.clone()], index = same, index[same]
        if len(index):
            yield Piece(rank, name, mask, reference_name, index.int())


def in_short(pieces: Sequence[Piece], shape: torch.Size) -> str:
    """'[0:40, :] on rank 0; [40:80, :] on rank 1'. A part that is no box gets a count too."""
    holders: dict[str, set[int]] = {}
    for piece in pieces:
        along = torch.unravel_index(piece.reference_index, shape) if shape else ()
        spans = [(int(index.min()), int(index.max()) + 1) for index in along]
        box = ", ".join(
            ":" if b - a == size else f"{a}:{b}" for (a, b), size in zip(spans, shape, strict=True)
        )
        count = len(piece.reference_index)
        part = f"[{box}]" if count == math.prod(b - a for a, b in spans) else f"{count} in [{box}]"
        holders.setdefault(part, set()).add(piece.rank)
    return "; ".join(f"{part} on {name_ranks(ranks)}" for part, ranks in holders.items())
