"""Finds changes to a model after it was split, which would give wrong gradients and no error."""

from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from hyper_parallel.distributed.common.hooks import has_gradient_hooks
from hyper_parallel.distributed.common.topology import Topology
from hyper_parallel.distributed.common.wrapping import installed_forwards, still_runs
from hyper_parallel.distributed.pipeline_parallel.stage import stage_of


class LaterChanges:
    def __init__(self, model: nn.Module, topology: Topology) -> None:
        self._forwards = installed_forwards(model)
        self._places = {
            (module, name) for module in model.modules() for name, _ in module.named_parameters(recurse=False)
        }
        self._is_sharded = topology.is_sharded
        # Under pp alone, a parameter has no replica to keep in step.
        self._axes = [axis for axis in ("dp", "fsdp", "cp", "tp") if topology.size(axis) > 1]

    def require_none(self, outermost: nn.Module) -> None:
        """`outermost` is the model, or a wrapper around it."""
        if self._axes and self._unmanaged(outermost):
            for unit in (module for module in outermost.modules() if isinstance(module, FSDPModule)):
                unit.reshard()  # a gathered parameter is no DTensor either
            if name := self._unmanaged(outermost):
                raise ValueError(
                    f"{name} was added or replaced after parallelize, so nothing would reduce its gradient "
                    f"over {', '.join(self._axes)}, and the ranks' copies would drift apart; "
                    "make it part of the model before parallelize, or freeze it"
                )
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
            if (is_sharded or weight in tied) and weight.requires_grad and has_gradient_hooks(weight):
                raise ValueError(
                    f"{name} has a hook from register_hook, which never sees the gradient under dp, fsdp or "
                    "cp, nor a tied weight's under pp; change .grad after the backward pass"
                )

    def _unmanaged(self, outermost: nn.Module) -> str | None:
        for prefix, module in outermost.named_modules():
            for name, weight in module.named_parameters(recurse=False):
                if weight.requires_grad and not (
                    (module, name) in self._places and isinstance(weight, DTensor)
                ):
                    return f"{prefix}.{name}".lstrip(".")
        return None
