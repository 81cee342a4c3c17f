"""Finds changes to a model after it was split, which would give wrong gradients and no error."""

from torch import nn
from torch.distributed.tensor import DTensor

from hyper_parallel.distributed.common.hooks import has_gradient_hooks
from hyper_parallel.distributed.common.state import state_of
from hyper_parallel.distributed.common.topology import Topology
from hyper_parallel.distributed.common.wrapping import installed_forwards, still_runs
from hyper_parallel.distributed.pipeline_parallel.stage import stage_of
from hyper_parallel.distributed.split_model.added_weights import AddedWeights


class LaterChanges:
    def __init__(self, model: nn.Module, topology: Topology) -> None:
        self._forwards = installed_forwards(model)
        self._model, self._is_sharded = model, topology.is_sharded

    @property
    def added(self) -> AddedWeights:
        state = state_of(self._model)
        assert state
        return state.require(AddedWeights)

    def require_none(self, outermost: nn.Module) -> None:
        """`outermost` is the model, or a wrapper around it."""
        self.added.adopt(outermost)
        self._require_working_hooks(outermost)
        for module, forward in self._forwards.items():
            if not still_runs(forward, module):
                raise ValueError(
                    f"the forward of a {type(module).__name__} was replaced after parallelize, which "
                    "removed its collectives; replace it before parallelize, or wrap it with functools.wraps"
                )

    def _require_working_hooks(self, outermost: nn.Module) -> None:
        """`fully_shard` runs none, and each stage would run a tied weight's on its own part of the sum."""
        stage = stage_of(outermost)
        tied = set(stage.ties.own()) if stage else set()
        is_sharded = self._is_sharded
        for name, weight in outermost.named_parameters() if tied or is_sharded else ():
            is_managed = weight in tied or (is_sharded and isinstance(weight, DTensor))
            if is_managed and weight.requires_grad and has_gradient_hooks(weight):
                raise ValueError(
                    f"{name} has a hook from register_hook, which never sees the gradient under dp, fsdp or "
                    "cp, nor a tied weight's under pp; change .grad after the backward pass"
                )
