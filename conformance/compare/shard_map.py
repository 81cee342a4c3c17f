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
        return tensor.flatten()[self.local_mask]

    def of_reference(self, tensor: Tensor) -> Tensor:
        return tensor.flatten()[self.reference_index]


def _base(dtype: torch.dtype) -> int:
    """Whole numbers up to this one are exact in the dtype."""
    return round(2 / torch.finfo(dtype).eps)


def digit_count(elements: int, dtype: torch.dtype) -> int:
    return max(1, math.ceil(math.log(elements, _base(dtype))))


@torch.no_grad()
def write_digit(weights: Mapping[str, Tensor], place: int, dtype: torch.dtype) -> None:
    """Overwrites each element with a digit of its number, plus 1: zero is left to padding."""
    start = 0
    for weight in weights.values():
        numbers = torch.arange(start, start + weight.numel()).view(weight.shape)
        weight.copy_(numbers // _base(dtype) ** place % _base(dtype) + 1)
        start += weight.numel()


def read_numbers(digits: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """A flat tensor of each element's number, or UNKNOWN."""
    numbers = torch.zeros(digits[0].numel(), dtype=torch.long)
    known = torch.ones_like(numbers, dtype=torch.bool)
    for place, marks in enumerate(digit.flatten().double() for digit in digits):
        known &= (marks >= 1) & (marks <= _base(dtype)) & (marks == marks.round())
        numbers += (marks.long() - 1) * _base(dtype) ** place
    return numbers.masked_fill_(~known, UNKNOWN)


def find_pieces(
    rank: int, name: str, values: Tensor, numbers: Tensor, reference: Mapping[str, Tensor]
) -> Iterator[Piece]:
    """The pieces of one local tensor. An element counts only if its real value is the reference's too."""
    if not (numbers != UNKNOWN).any():
        return
    lowest, highest = int(numbers[numbers != UNKNOWN].min()), int(numbers.max())
    stops = accumulate(weight.numel() for weight in reference.values())
    for (reference_name, weight), stop in zip(reference.items(), stops, strict=True):
        start = stop - weight.numel()
        if stop <= lowest or start > highest:
            continue
        mask = (numbers >= start) & (numbers < stop)
        index = numbers[mask] - start
        same = values.flatten()[mask] == weight.detach().flatten()[index]
        mask[mask.clone()] = same
        if same.any():
            yield Piece(rank, name, mask, reference_name, index[same].int())
