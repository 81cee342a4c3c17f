"""One random state for the ranks that share a batch, so that they sample the same tokens."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from hyper_parallel.distributed.common.state import state_of
from hyper_parallel.distributed.common.topology import MODEL_AXES


@contextmanager
def shared_random_state(model: nn.Module) -> Iterator[None]:
    """Inside the block, the ranks of a data-parallel replica draw what the first of them would.

    That rank's state moves on as in a single process, so its seed reproduces a run. The others get their
    own back. Does nothing for a plain model.
    """
    if (state := state_of(model)) is None:
        yield
        return
    topology, device_type = state.topology, state.topology.mesh.device_type
    generator = torch if device_type == "cpu" else torch.get_device_module(device_type)
    own_state = generator.get_rng_state()
    shared_state = own_state.to(device_type, copy=True)
    topology.take_from_first(shared_state, *MODEL_AXES)
    generator.set_rng_state(shared_state.cpu())
    try:
        yield
    finally:
        if any(topology.rank(axis) for axis in MODEL_AXES):
            generator.set_rng_state(own_state)
