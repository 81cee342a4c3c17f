"""Refuses state that `torch.save` wrote on another rank. DTensor would take its shards for this rank's."""

import functools
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook


def refuse_foreign_shards(model: nn.Module) -> None:
    """Comes before fused weights get their hooks, which would reorder such state."""
    _watch_optimizers()
    for module in model.modules():
        if any(isinstance(weight, DTensor) for weight in module.parameters()):
            module.register_load_state_dict_pre_hook(_check_weights)


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_check_optimizer)  # torch has no hook for all optimizers' loads


def _check_weights(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Those of its parts too, so that none has been loaded when one is refused."""
    for name, weight in module.named_parameters(remove_duplicate=False):
        _require_own(prefix + name, state.get(prefix + name), weight)


def _check_optimizer(optimizer: Optimizer, *_: Any) -> None:
    for weight, state in optimizer.state.items():
        for name, value in state.items() if isinstance(state, dict) else ():
            _require_own(f"the optimizer's {name}", value, weight)


def _require_own(name: str, value: Any, weight: Tensor) -> None:
    """A pickled mesh keeps the place of the rank that saved it."""
    if not isinstance(value, DTensor) or not isinstance(weight, DTensor):
        return
    saved, own = value.device_mesh, weight.device_mesh
    if saved is own or saved.shape != own.shape:
        return
    places = zip(saved.get_coordinate() or (), own.get_coordinate() or (), value.placements, strict=False)
    if any(there != here and not placement.is_replicate() for there, here, placement in places):
        raise ValueError(
            f"{name} is another rank's shard: torch.save writes only what its own rank holds; "
            "call hyper_parallel.save_checkpoint and load_checkpoint on every rank"
        )
