"""Runs Adafactor on split weights, whose means over rows, over columns and over all elements no shard has.

Each weight is gathered in turn, and the optimizer's own step runs on it. Its state is small, so every rank
keeps all of it.
"""

import copy
import functools
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from hyper_parallel.distributed.weights.parameters import whole_of
from hyper_parallel.distributed.weights.reordered_rows.tensor import parts_of

_HIDDEN = "_hyper_parallel_hidden_gradients"


def steps_on_whole_weights(optimizer: Optimizer) -> bool:
    """torch's class, or transformers'."""
    return any(kind.__name__ == "Adafactor" for kind in type(optimizer).__mro__)


@functools.cache
def watch_factored_optimizers() -> None:
    register_optimizer_step_pre_hook(_step_split_weights)
    register_optimizer_step_post_hook(_show_gradients)


def _step_split_weights(optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
    """Then hides their gradients, so that the step itself takes only the plain weights."""
    if not steps_on_whole_weights(optimizer):
        return None
    split = [(group, each) for group in optimizer.param_groups for each in group["params"]]
    if not (split := [(group, each) for group, each in split if isinstance(each, DTensor)]):
        return None
    if closure := kwargs.get("closure", args[1] if len(args) > 1 else None):
        with torch.enable_grad():
            loss = closure()
        args, kwargs = args[:1], {"closure": lambda: loss}
    gradients = {weight: weight.grad for _, weight in split if weight.grad is not None}
    for group, weight in split:
        if weight in gradients:
            _step(optimizer, group, weight, gradients[weight])
    for weight in gradients:
        weight.grad = None
    vars(optimizer)[_HIDDEN] = gradients
    return args, kwargs


def _show_gradients(optimizer: Optimizer, *_: Any) -> None:
    for weight, gradient in vars(optimizer).pop(_HIDDEN, {}).items():
        weight.grad = gradient


@torch.no_grad()
def _step(optimizer: Optimizer, group: dict[str, Any], weight: Tensor, gradient: Tensor) -> None:
    whole = nn.Parameter(whole_of(weight).clone())
    whole.grad = whole_of(gradient)
    state = optimizer.state[weight]
    state.update({key: whole_of(each) for key, each in state.items() if isinstance(each, DTensor)})  # loaded
    alone = copy.copy(optimizer)  # without the hooks on the instance
    alone.param_groups, alone.state = [group | {"params": [whole]}], defaultdict(dict, {whole: state})
    type(optimizer).step(alone)
    for part in parts_of(weight):
        if part.box.size:
            part.values.copy_(part.box.of(whole))
