"""Whole tensors and the ranks' pieces of them, by code that shares no mistake with the library."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from conformance.ports.hyper_parallel.layout_oracle.examples import Places, Spread
from conformance.ports.hyper_parallel.layout_oracle.samples import Sample, Slot

SHARES_MEMORY, TRACKED = "shares memory with an input", "requires grad"
KNOWN_VIEW = "is known to autograd as a view of an input"

# Small whole numbers, in parts so large that the dtype holds them exactly and the next narrower one doesn't.
_CANCELLING = {
    "cancelling": (torch.float64, 2**36),
    "cancelling float32": (torch.float32, 2**12),
    "cancelling integer": (torch.int64, 2**55),
}

_REDUCTIONS: dict[str, Callable[[Sequence[float]], float]] = {
    "sum": sum,
    "avg": lambda parts: sum(parts) / len(parts),
    "max": lambda parts: math.nan if any(map(math.isnan, parts)) else max(parts),
    "min": lambda parts: math.nan if any(map(math.isnan, parts)) else min(parts),
}


@functools.cache
def coordinates(mesh: tuple[int, ...]) -> list[tuple[int, ...]]:
    """By rank."""
    return list(itertools.product(*map(range, mesh)))


@functools.lru_cache(maxsize=1024)
def whole_input(slot: Slot, number: int, seed: int) -> Tensor:
    """Shared; don't change it."""
    generator = _generator(seed, number)
    if slot.values in _CANCELLING:
        return torch.randint(-2, 3, slot.shape, generator=generator).to(_CANCELLING[slot.values][0])
    match slot.values:
        case "index":
            return torch.randint(max(slot.limit, 1), slot.shape, generator=generator)
        case "distinct":
            return torch.randperm(slot.limit, generator=generator)[: math.prod(slot.shape)].view(slot.shape)
        case "bool":
            return torch.randint(2, slot.shape, generator=generator).bool()
        case "integer" | "coarse":  # few values, so that comparisons meet ties
            whole = torch.randint(-2, 3, slot.shape, generator=generator)
            return whole if slot.values == "integer" else whole.double()
        case "special":
            options = torch.tensor([1.5, -0.75, math.nan, math.inf, -math.inf], dtype=torch.float64)
            return options[torch.randint(len(options), slot.shape, generator=generator)]
        case "float32":
            return _on_a_grid(_signed(slot.shape, generator)).float()
    values = _signed(slot.shape, generator)
    if slot.values == "lone nan":  # one to a row, along a diagonal, so that each rank has some row's
        values.view(-1)[:: (slot.shape[-1] if slot.shape else 0) + 1] = math.nan
    return values.abs() if slot.values == "positive" else values


@functools.lru_cache(maxsize=1024)
def whole_gradient(shape: tuple[int, ...], dtype: torch.dtype, number: int, seed: int) -> Tensor:
    """What comes back to an output. Shared; don't change it."""
    return _signed(shape, _generator(seed, 100 + number)).to(dtype)


def shard_of(whole: Tensor, spread: Spread, mesh: Sequence[int], coordinate: Sequence[int]) -> Tensor:
    """What the rank holds once pending reductions are done."""
    for axis in spread.order:
        if isinstance(dim := spread.places[axis], int):
            chunks, at = whole.chunk(mesh[axis], dim), coordinate[axis]
            whole = chunks[at] if at < len(chunks) else whole.narrow(dim, 0, 0)
    return whole


@functools.lru_cache(maxsize=8192)
def input_piece(
    slot: Slot, number: int, seed: int, spread: Spread, mesh: tuple[int, ...], coordinate: tuple[int, ...]
) -> Tensor:
    """What the rank holds. The parts of a pending reduction are unequal and of mixed sign. Shared."""
    whole, generator = whole_input(slot, number, seed), _generator(seed, 200 + number)
    _, scale = _CANCELLING.get(slot.values, (None, 1))
    for place, count, at in zip(spread.places, mesh, coordinate, strict=True):
        if isinstance(place, str):
            whole = _parts(whole, place, count, scale, generator)[at]
    return shard_of(whole, spread, mesh, coordinate).clone(memory_format=torch.contiguous_format)


def reduce_pending(pieces: Sequence[list[float]], places: Places, mesh: tuple[int, ...]) -> list[list[float]]:
    """By rank, the flat shard that the ranks' flat pieces stand for."""
    held = dict(zip(coordinates(mesh), pieces, strict=True))
    for axis, place in enumerate(places):
        if isinstance(place, str):
            peers = {
                at: [held[(*at[:axis], peer, *at[axis + 1 :])] for peer in range(mesh[axis])] for at in held
            }
            held = {
                at: list(map(_REDUCTIONS[place], zip(*parts, strict=True))) for at, parts in peers.items()
            }
    return list(held.values())


def autocast_for(sample: Sample) -> AbstractContextManager[Any]:
    return torch.autocast("cpu", sample.autocast) if sample.autocast else nullcontext()


def outputs_of(result: Any, inputs: Sequence[Tensor]) -> list[Tensor] | None:
    """None for a result of Python numbers. An op that returns nothing has changed its first tensor."""
    if result is None or isinstance(result, Tensor):
        return [inputs[0] if result is None else result]
    is_sequence = isinstance(result, tuple) or (isinstance(result, list) and result)
    return list(result) if is_sequence and all(isinstance(each, Tensor) for each in result) else None


def traits_of(
    output: Tensor, inputs: Sequence[Tensor], values_of: Callable[[Any], Tensor] = lambda whole: whole
) -> tuple[str, ...]:
    """What later ops would notice of an output, beyond its values."""
    storage = values_of(output).untyped_storage()
    shares = any(values_of(each).untyped_storage() is storage for each in inputs)
    # Or else a change in place to one of the two leaves the other's gradient wrong.
    is_known = any(output._base is each for each in inputs)
    return (SHARES_MEMORY,) * shares + (KNOWN_VIEW,) * is_known + (TRACKED,) * output.requires_grad


def _generator(seed: int, number: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed * 1009 + number)


def _signed(shape: Sequence[int], generator: torch.Generator) -> Tensor:
    """From 0.5 to 2 in size: clear of the poles and kinks at 0, where rounding would decide."""
    uniform = torch.rand(tuple(shape), generator=generator, dtype=torch.float64) * 3 - 1.5
    return uniform + torch.where(uniform < 0, -0.5, 0.5)


def _on_a_grid(values: Tensor) -> Tensor:
    """So that float32 adds them exactly, while half precision can't hold them."""
    return (values * 4096).round() / 4096


def _parts(whole: Tensor, reduction: str, count: int, scale: int, generator: torch.Generator) -> Tensor:
    noise = _on_a_grid(2 * _signed((count, *whole.shape), generator))
    if reduction in ("sum", "avg"):
        noise = (noise * scale).to(whole.dtype)
        noise[0] += whole * (count if reduction == "avg" else 1) - noise.sum(0)
        return noise
    distance = noise - noise.amin(0)  # 0 on the rank that holds the true value
    if whole.is_floating_point():  # only that rank has a NaN, so an op that drops it shows
        whole = torch.where(whole.isnan() & (distance > 0), 0, whole)
    if whole.dtype == torch.bool:
        return whole & (distance == 0) if reduction == "max" else whole | (distance > 0)
    return whole - distance.to(whole.dtype) if reduction == "max" else whole + distance.to(whole.dtype)
