"""A module that a style splits, and what the style declares of it."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from hyper_parallel.core.cuts import chunk_ranges
from hyper_parallel.distributed.weights.local_view import Use
from hyper_parallel.distributed.weights.parameters import shadowed


@dataclass(frozen=True)
class Region:
    """Whole activations go into `block`.

    The output of `summed` is a pending sum, and all after it is whole. Without one, the block's output is
    split on its last dimension. `settings` are the block's attributes on this rank, which may be `idle`.
    `by_values`: the layout rules can't follow the block, as when it slices a fused weight's output.
    """

    block: nn.Module
    summed: nn.Module | None
    uses: Mapping[tuple[nn.Module, str], Use]
    settings: Mapping[str, Any] = field(default_factory=dict)
    idle: bool = False
    by_values: bool = False

    def local_parameters(self, mesh: DeviceMesh) -> dict[tuple[nn.Module, str], Tensor]:
        """What this rank will compute with, cut from the unsplit parameters. The bias comes after the sum."""
        return {
            (owner, name): _own_part(owner.get_parameter(name).detach(), use, mesh).to(mesh.device_type)
            for (owner, name), use in self.uses.items()
            if (owner, name) != (self.summed, "bias")
        }

    def own_columns(self, inputs: Tensor, mesh: DeviceMesh) -> Tensor:
        """What this rank has of the whole input of `summed`."""
        assert self.summed is not None
        return _own_part(inputs.flatten(0, -2), self.uses[self.summed, "weight"], mesh).unflatten(
            0, inputs.shape[:-1]
        )

    def split_parameters(self, mesh: DeviceMesh) -> dict[tuple[nn.Module, str], Tensor]:
        """The same as DTensors.

        `Shard` can't say "6 heads here, 3 there". Such a share stands for a model in which every rank has
        one of its size, and each rank checks its own.
        """
        is_regular = all(use.ranges is None for use in self.uses.values())
        split: dict[tuple[nn.Module, str], Tensor] = {}
        for (owner, name), local in self.local_parameters(mesh).items():
            use = self.uses[owner, name]
            placement = use.placement if use.ranges is None else Shard(use.dim)
            whole = torch.empty(owner.get_parameter(name).shape, device="meta")
            sizes: dict[str, Any] = {"shape": whole.shape, "stride": whole.stride()} if is_regular else {}
            split[owner, name] = DTensor.from_local(local.contiguous(), mesh, [placement], **sizes)
        return split

    @contextmanager
    def holding(self, parameters: Mapping[tuple[nn.Module, str], Tensor], mesh: DeviceMesh) -> Iterator[None]:
        """For the time being, the unsplit block has these parameters and this rank's settings."""
        with ExitStack() as stack:
            for owner in self.block.modules():
                buffers = {
                    name: each.to(mesh.device_type) for name, each in owner.named_buffers(recurse=False)
                }
                own = {
                    name: parameters.get((owner, name)) for name, _ in owner.named_parameters(recurse=False)
                }
                stack.enter_context(shadowed(owner, buffers | own))
            for name, value in self.settings.items():
                stack.callback(setattr, self.block, name, getattr(self.block, name))
                setattr(self.block, name, value)
            yield


def replicated(tensor: Tensor, mesh: DeviceMesh) -> DTensor:
    return DTensor.from_local(tensor, mesh, [Replicate()])


def _own_part(whole: Tensor, use: Use, mesh: DeviceMesh) -> Tensor:
    whole, dim, ranges = use.at_rest(whole), use.dim, use.ranges
    if isinstance(use.placement, Shard):
        dim = use.placement.dim
        ranges = (chunk_ranges(whole.shape[dim], mesh.size())[mesh.get_local_rank()],)
    if ranges is None:
        return whole
    return torch.cat([whole.narrow(dim, piece.start, len(piece)) for piece in ranges], dim)
