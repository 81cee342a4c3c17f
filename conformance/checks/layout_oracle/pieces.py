"""Whole tensors and the ranks' pieces of them, by code that shares no mistake with the library."""

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from conformance.checks.layout_oracle.examples import Example, Places

_REDUCTIONS: dict[str, Callable[[Tensor, int], Tensor]] = {
    "sum": torch.sum,
    "avg": torch.mean,
    "max": torch.amax,
    "min": torch.amin,
}


def coordinates(mesh: Sequence[int]) -> list[tuple[int, ...]]:
    """By rank."""
    return list(itertools.product(*map(range, mesh)))


def whole_inputs(example: Example) -> list[Tensor]:
    generator = torch.Generator().manual_seed(example.seed)
    wholes = []
    for operand in example.operands:
        if operand.values == "index":
            wholes.append(torch.randint(operand.limit, operand.shape, generator=generator))
        else:
            values = _signed(operand.shape, generator)
            wholes.append(values.abs() if operand.values == "positive" else values)
    return wholes


def whole_output_gradient(example: Example, shape: Sequence[int]) -> Tensor:
    return _signed(shape, torch.Generator().manual_seed(example.seed + 1))


def shard_of(whole: Tensor, places: Places, mesh: Sequence[int], coordinate: Sequence[int]) -> Tensor:
    """What the rank holds once pending reductions are done."""
    for place, count, at in zip(places, mesh, coordinate, strict=True):
        if isinstance(place, int):
            chunks = whole.chunk(count, place)
            whole = chunks[at] if at < len(chunks) else whole.narrow(place, 0, 0)
    return whole


def piece_of(
    whole: Tensor, places: Places, mesh: Sequence[int], coordinate: Sequence[int], seed: int
) -> Tensor:
    """What the rank holds. The parts of a pending reduction are unequal and of mixed sign."""
    generator = torch.Generator().manual_seed(seed)
    for place, count, at in zip(places, mesh, coordinate, strict=True):
        if isinstance(place, str):
            whole = _parts(whole, place, count, generator)[at]
    return shard_of(whole, places, mesh, coordinate).clone(memory_format=torch.contiguous_format)


def reduce_pending(pieces: Sequence[Tensor], places: Places, mesh: Sequence[int]) -> list[Tensor]:
    """By rank, the shard that the ranks' pieces stand for."""
    held = dict(zip(coordinates(mesh), pieces, strict=True))
    for axis, place in enumerate(places):
        if isinstance(place, str):
            held = {
                at: _REDUCTIONS[place](
                    torch.stack([held[(*at[:axis], peer, *at[axis + 1 :])] for peer in range(mesh[axis])]), 0
                )
                for at in held
            }
    return list(held.values())


def _signed(shape: Sequence[int], generator: torch.Generator) -> Tensor:
    """From 0.5 to 2 in size: clear of the poles and kinks at 0, where rounding would decide."""
    uniform = torch.rand(tuple(shape), generator=generator, dtype=torch.float64) * 3 - 1.5
    return uniform + torch.where(uniform < 0, -0.5, 0.5)


def _parts(whole: Tensor, reduction: str, count: int, generator: torch.Generator) -> Tensor:
    noise = (2 * _signed((count, *whole.shape), generator)).to(whole.dtype)
    if reduction in ("sum", "avg"):
        noise[0] += whole * (count if reduction == "avg" else 1) - noise.sum(0)
        return noise
    distance = noise - noise.amin(0)  # 0 on the rank that holds the true value
    return whole - distance if reduction == "max" else whole + distance
