"""Brings a step's logits together from the ranks that hold parts of them."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from hyper_parallel.core.collectives import join_shards
from hyper_parallel.infer.config import GenerationConfig


def prepare_logits_for_sampling(logits: Tensor, config: GenerationConfig) -> Tensor:
    """Each row from its owner in the context group, and then the whole vocabulary."""
    return gather_tensor_parallel_logits(gather_context_parallel_logits(logits, config), config)


def gather_context_parallel_logits(logits: Tensor, config: GenerationConfig) -> Tensor:
    """Gives every rank each row as its `context_logits_rank` has it. All ranks pass the same shape."""
    group = config.context_process_group
    if config.context_logits_rank is None or group is None or _is_alone(group):
        return logits
    owners = _owners(config.context_logits_rank, len(logits), group.size())
    if len(set(owners)) == 1:
        owned = logits.detach().clone(memory_format=torch.contiguous_format)
        dist.broadcast(owned, group=group, group_src=owners[0])
        return owned
    # Selected, not summed under a mask: what the other ranks hold for a row may be NaN.
    by_rank = join_shards(logits.detach()[None], 0, [1] * group.size(), group)
    return by_rank[owners, list(range(len(logits)))]


def gather_tensor_parallel_logits(logits: Tensor, config: GenerationConfig) -> Tensor:
    """Joins the vocabulary shards in rank order. They may be unequal, or empty."""
    group, dim = config.logits_process_group, config.logits_gather_dim
    if not config.gather_logits or group is None or _is_alone(group):
        return logits
    if -dim > logits.ndim:
        raise ValueError(f"logits_gather_dim={dim} is out of range for logits of shape {tuple(logits.shape)}")
    own_shape = torch.tensor([logits.shape], device=logits.device)
    shapes = join_shards(own_shape, 0, [1] * group.size(), group).tolist()
    # gloo aborts the process on tensors of unlike sizes.
    if len({(*shape[:dim], *shape[dim:][1:]) for shape in shapes}) > 1:
        raise ValueError(
            f"logits have the shapes {shapes} on the ranks, which differ outside dimension {dim}"
        )
    return join_shards(logits, dim, [shape[dim] for shape in shapes], group)


def _is_alone(group: ProcessGroup) -> bool:
    """Also for a rank outside the group, whose size there is -1."""
    return not dist.is_initialized() or dist.get_world_size(group) <= 1


def _owners(given: Any, rows: int, group_size: int) -> list[int]:
    owners = given.tolist() if isinstance(given, Tensor) else given
    by_row = list(owners) if isinstance(owners, list | tuple) else [owners] * rows
    if len(by_row) != rows or not all(type(owner) is int for owner in by_row):
        raise ValueError(f"context_logits_rank={given!r} is neither one rank nor one for each of {rows} rows")
    if not all(0 <= owner < group_size for owner in by_row):
        raise ValueError(f"context_logits_rank={given!r} is out of range for a group of {group_size} ranks")
    return by_row
