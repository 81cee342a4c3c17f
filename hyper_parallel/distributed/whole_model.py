"""transformers' methods that would go wrong on a split model, made to work on all ranks together."""

import contextlib
import functools
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from hyper_parallel.distributed.shared_rng import shared_random_state


def make_methods_collective(model: nn.Module) -> None:
    for name, method in (("generate", _generate), ("save_pretrained", _save_pretrained)):
        if hasattr(model, name):
            vars(model)[name] = functools.partial(method, model)


def share_dropout_masks(model: nn.Module, modules: Iterable[nn.Module]) -> None:
    for module in modules:
        if isinstance(module, nn.Dropout):
            vars(module)["forward"] = functools.partial(_drop_alike, model, module)


def _generate(model: Any, *args: Any, **kwargs: Any) -> Any:
    """Left alone, ranks would sample different tokens and sum unrelated parts."""
    with shared_random_state(model):
        return type(model).generate(model, *args, **kwargs)


def _drop_alike(model: nn.Module, dropout: nn.Dropout, inputs: Tensor) -> Tensor:
    """With a mask of its own on each rank, the replicated weights would drift apart."""
    is_on = dropout.training and dropout.p
    with shared_random_state(model, ("cp", "tp")) if is_on else contextlib.nullcontext():
        return type(dropout).forward(dropout, inputs)


@torch.no_grad()
def _save_pretrained(model: Any, *args: Any, **kwargs: Any) -> None:
    """Every rank calls it, and the first writes the whole weights."""
    gathered: dict[Tensor, Tensor] = {}  # so that tied weights stay one tensor
    state = model.state_dict(keep_vars=True)
    for tensor in state.values():
        if tensor not in gathered:
            whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
            gathered[tensor] = whole.detach().cpu() if dist.get_rank() == 0 else torch.empty(0)
    failure: list[Exception | None] = [None]
    if dist.get_rank() == 0:
        try:
            weights = {name: gathered[tensor] for name, tensor in state.items()}
            type(model).save_pretrained(model, *args, **{"state_dict": weights, **kwargs})
        except Exception as error:  # the other ranks must not wait, or go on as if it were saved
            failure[0] = error
    dist.broadcast_object_list(failure)
    if failure[0]:
        raise failure[0]
