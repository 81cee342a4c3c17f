"""Gives a model's fused weights their class, and reorders the tensors that are loaded in their place."""

import functools
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from hyper_parallel.distributed.weights.local_view import Use, viewed_parameters
from hyper_parallel.distributed.weights.reordered_rows.tensor import (
    ReorderedDTensor,
    converted,
    kind_for,
    relabelled,
)
from hyper_parallel.distributed.weights.reordered_rows.torch_internals import (
    arrange_broadcast_tensors,
    label_reduced_gradients,
)


def mark_reordered_weights(model: nn.Module) -> None:
    """Comes after `fully_shard`, which makes parameters of its own and keeps referring to them."""
    modules = set()
    for module, view, name in viewed_parameters(model):
        if order := view.uses[name].order:
            getattr(module, name).__class__ = kind_for(order)
            modules.add(module)
    for module in modules:
        module.register_load_state_dict_pre_hook(_reorder_loaded_weights)
        _watch_other_loads()


@functools.cache
def _watch_other_loads() -> None:
    register_optimizer_step_pre_hook(_reorder_loaded_state)
    arrange_broadcast_tensors(_at_rest)
    label_reduced_gradients(_like_its_weight)


def _like_its_weight(weight: Tensor | None, gradient: DTensor) -> DTensor:
    return relabelled(gradient, type(weight)) if isinstance(weight, ReorderedDTensor) else gradient


def _reorder_loaded_weights(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """With `assign=True` they become the parameters."""
    for name, weight in module.named_parameters(recurse=False):
        if isinstance(value := state.get(prefix + name), DTensor) and value.shape == weight.shape:
            state[prefix + name] = converted(value, type(weight))  # type: ignore[arg-type]


def _reorder_loaded_state(optimizer: Optimizer, *_: Any) -> None:
    """Once, or each step would gather it."""
    for weight, state in optimizer.state.items():
        if isinstance(weight, ReorderedDTensor):
            for key, value in state.items():
                if isinstance(value, DTensor) and value.shape == weight.shape:
                    state[key] = converted(value, type(weight))


def _at_rest(target: Tensor, whole: Tensor) -> Tensor:
    """In the place of a target on the meta device, torch makes a plain DTensor."""
    is_reordered = isinstance(target, ReorderedDTensor) and not target.is_meta and target.shape == whole.shape
    return Use(order=target.order).at_rest(whole) if is_reordered else whole  # type: ignore[attr-defined]
