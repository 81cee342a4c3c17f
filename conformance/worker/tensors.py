"""Getting at the tensors in a call's arguments and results."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only

from conformance.ranks.group import device


def whole(tensor: Any) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def on_device(value: Any) -> Any:
    """With its tensors on this process's device."""
    return value if device().type == "cpu" else tree_map_only(Tensor, lambda each: each.to(device()), value)


def plain_copy(tensor: Tensor) -> Tensor:
    """On the CPU, free of its graph, its subclass and the rest of its storage, so that it pickles small."""
    return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach().to_dense())


def tensors_in(value: Any, path: str = "output") -> dict[str, Tensor]:
    """By their paths through nested mappings, lists and tuples."""
    if isinstance(value, Tensor):
        return {path: value}
    if not isinstance(value, Mapping | list | tuple):
        return {}
    items = value.items() if isinstance(value, Mapping) else enumerate(value)
    return {
        name: tensor for key, item in items for name, tensor in tensors_in(item, f"{path}[{key!r}]").items()
    }


def float_tensors(value: Any) -> dict[str, Tensor]:
    return {path: tensor for path, tensor in tensors_in(value).items() if tensor.is_floating_point()}
