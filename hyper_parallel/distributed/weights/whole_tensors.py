"""Lets `load_state_dict` take the plain model's state dict. Each rank keeps its own shards of it."""

from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from hyper_parallel.distributed.weights.reordered_rows.tensor import parts_of


def accept_whole_tensors(model: nn.Module, absent: Collection[str] = ()) -> None:
    """`absent` has the names of the modules and weights that other stages hold."""
    if absent:
        model.register_load_state_dict_pre_hook(partial(_drop, tuple(f"{name}." for name in absent)))
    for module in model.modules():
        if any(isinstance(weight, DTensor) for weight in module.parameters(recurse=False)):
            module.register_load_state_dict_pre_hook(_cut)


def _drop(absent: tuple[str, ...], model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for key in [key for key in state if f"{key.removeprefix(prefix)}.".startswith(absent)]:
        del state[key]


def _cut(module: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: Any) -> None:
    if not any(weight.is_meta for weight in module.parameters(recurse=False)):
        metadata["assign_to_params_buffers"] = False  # new parameters would lose their ties and hooks
    for name, weight in module.named_parameters(recurse=False, remove_duplicate=False):
        whole = state.get(prefix + name)
        is_whole = (
            isinstance(whole, Tensor) and not isinstance(whole, DTensor) and whole.shape == weight.shape
        )
        if is_whole and isinstance(weight, DTensor):
            state[prefix + name] = _shards_of(whole, weight)  # type: ignore[arg-type]


@torch.no_grad()
def _shards_of(whole: Tensor, like: DTensor) -> Tensor:
    shards = torch.empty_like(like, dtype=whole.dtype)
    for part in parts_of(shards):
        if part.box.size:
            part.values.copy_(part.box.of(whole))
    return shards
