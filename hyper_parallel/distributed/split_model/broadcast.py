"""Gives all ranks the weights and buffers of the mesh's first rank."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from hyper_parallel.core.mesh import AXES
from hyper_parallel.distributed.common.topology import Topology

_PARCEL = 2**20


def require_values(model: nn.Module, topology: Topology) -> None:
    tensors = (*model.named_parameters(), *model.named_buffers())
    empty = next((name for name, tensor in tensors if tensor.is_meta), None)
    if name := next(filter(None, topology.gather(empty, *AXES)), None):
        raise NotImplementedError(
            f"{name} is on the meta device, and a model can't be initialised once it is split; build it "
            "on the CPU, or call hyper_parallel.from_config, with which no rank holds all weights"
        )


@torch.no_grad()
def take_first_ranks_state(model: nn.Module, topology: Topology, axes: Sequence[str] = AXES) -> None:
    """A little at a time, so that a model too large for the device can wait on the CPU."""
    for tensors in _in_parcels(
        [each for each in (*model.parameters(), *model.buffers()) if not each.is_meta]
    ):
        staged = torch.cat([tensor.detach().to(topology.device).flatten() for tensor in tensors])
        topology.take_from_first(staged, *axes)
        for tensor, values in zip(tensors, staged.split([each.numel() for each in tensors]), strict=True):
            tensor.copy_(values.view(tensor.shape))


def _in_parcels(tensors: list[Tensor]) -> Iterator[list[Tensor]]:
    """Small neighbours of one dtype travel together."""
    parcel: list[Tensor] = []
    size = 0
    for tensor in tensors:
        if parcel and (tensor.dtype != parcel[0].dtype or size + tensor.numel() > _PARCEL):
            yield parcel
            parcel, size = [], 0
        parcel.append(tensor)
        size += tensor.numel()
    if parcel:
        yield parcel
