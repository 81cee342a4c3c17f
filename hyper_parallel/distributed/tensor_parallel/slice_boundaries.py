"""Wrappers inside a block of the style `sliced`, where whole activations become a rank's slices."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from hyper_parallel.core.collectives import fan_out, join_shards, sum_over_group
from hyper_parallel.distributed.common.wrapping import Forward, wrap_forward
from hyper_parallel.distributed.tensor_parallel.boundaries import note_boundary
from hyper_parallel.distributed.tensor_parallel.slices import Ranges


def taken(whole: Tensor, ranges: Ranges, dim: int = -1) -> Tensor:
    return torch.cat([whole.narrow(dim, own.start, len(own)) for own in ranges], dim)


def own_heads(whole: Any, dim: int, heads: int, own: range) -> Any:
    """`dim` may have the batch's rows folded in, as ALiBi's has. What broadcasts over the heads stays."""
    if not isinstance(whole, Tensor) or whole.ndim <= dim or whole.shape[dim] % heads:
        return whole
    return whole.unflatten(dim, (-1, heads)).narrow(dim + 1, own.start, len(own)).flatten(dim, dim + 1)


@dataclass
class EnterLinears:
    """Forward: nothing. Backward: one all-reduce for each tensor, however many of the linears read it."""

    mesh: DeviceMesh
    _entered: list[tuple[Tensor, Tensor]] = field(default_factory=list)

    def attach(self, linears: Sequence[nn.Module], output: nn.Module) -> None:
        for linear in linears:
            note_boundary(linear, self)
            wrap_forward(linear, self._enter)
        output.register_forward_pre_hook(self._forget)

    def _enter(self, forward: Forward, whole: Tensor, /) -> Tensor:
        if not (whole.requires_grad and torch.is_grad_enabled()):
            return forward(whole)
        if not any(seen is whole for seen, _ in self._entered):
            self._entered.append((whole, fan_out(whole, self.mesh.get_group())))
        return forward(next(shared for seen, shared in self._entered if seen is whole))

    def _forget(self, *_: Any) -> None:
        self._entered.clear()


@dataclass
class ExchangeRows:
    """For a linear whose shards are not its ranks' heads: joins the products, and keeps the own heads'."""

    mesh: DeviceMesh
    sizes: list[int]
    own: Ranges

    def attach(self, linear: nn.Module) -> None:
        note_boundary(linear, self)
        wrap_forward(linear, self._run)

    def _run(self, forward: Forward, inputs: Tensor, /) -> Tensor:
        group = self.mesh.get_group()
        return taken(fan_out(join_shards(forward(inputs), -1, self.sizes, group), group), self.own)


@dataclass
class AcrossHeads:
    """For a norm over all heads: every rank runs it on all features, and keeps its own."""

    mesh: DeviceMesh
    by_rank: list[Ranges]
    length: int

    def attach(self, norm: nn.Module) -> None:
        rank = self.mesh.get_local_rank()
        self._own = self.by_rank[rank]
        # A head that several ranks have comes from the first of them.
        seen = {row for ranges in self.by_rank[:rank] for own in ranges for row in own}
        rows = [row for own in self._own for row in own]
        places = {row: place for place, row in enumerate(rows) if row not in seen}
        self._sources = torch.tensor([places.get(row, len(rows)) for row in range(self.length)], device="cpu")
        wrap_forward(norm, self._run)

    def _run(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Tensor:
        whole = forward(
            *map(self._joined, args), **{name: self._joined(each) for name, each in kwargs.items()}
        )
        return taken(whole, self._own)

    def _joined(self, own: Any) -> Any:
        if not isinstance(own, Tensor):
            return own
        group = self.mesh.get_group()
        spread = nn.functional.pad(own, (0, 1)).index_select(-1, self._sources.to(own.device))
        return fan_out(sum_over_group(spread, group), group)


@dataclass
class SliceHeadInputs:
    """For arguments of the block that have something for each head. `dims` is by their names."""

    mesh: DeviceMesh
    dims: Mapping[str, int]
    heads: int
    own: range

    def attach(self, block: nn.Module) -> None:
        self._names = list(inspect.signature(block.forward).parameters)
        wrap_forward(block, self._run)

    def _run(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        sliced = (self._sliced(name, each) for name, each in zip(self._names, args, strict=False))
        return forward(*sliced, **{name: self._sliced(name, each) for name, each in kwargs.items()})

    def _sliced(self, name: str, value: Any) -> Any:
        if name not in self.dims or own_heads(value, self.dims[name], self.heads, self.own) is value:
            return value
        return own_heads(fan_out(value, self.mesh.get_group()), self.dims[name], self.heads, self.own)
