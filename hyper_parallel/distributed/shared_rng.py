"""One random state for the ranks that share a batch, so that they sample the same tokens."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor


@contextmanager
def shared_random_state(model: nn.Module) -> Iterator[None]:
    """Inside the block, every rank of the model's tp group draws what the group's first rank would.

    That rank's state moves on as in a single process, so its seed reproduces a run. The others get their
    own back. Does nothing for a plain model.
    """
    mesh = next((weight.device_mesh for weight in model.parameters() if isinstance(weight, DTensor)), None)
    if mesh is None or "tp" not in (mesh.mesh_dim_names or ()):
        yield
        return
    generator = torch if mesh.device_type == "cpu" else torch.get_device_module(mesh.device_type)
    own_state = generator.get_rng_state()
    shared_state = own_state.to(mesh.device_type, copy=True)
    dist.broadcast(shared_state, group=mesh.get_group("tp"), group_src=0)
    generator.set_rng_state(shared_state.cpu())
    try:
        yield
    finally:
        if mesh.get_local_rank("tp") != 0:
            generator.set_rng_state(own_state)
