"""Collectives that autograd sees. None of them changes its input.

They follow the tensor-parallel convention: a tensor that is the same on all ranks has its whole gradient
on each of them. Each backward is written with the others, so that second derivatives are right too.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup


def sum_over_group(part: Tensor, group: ProcessGroup) -> Tensor:
    """Forward: the sum of the ranks' parts. Backward: nothing."""
    return _SumOverGroup.apply(part, group)


def fan_out(whole: Tensor, group: ProcessGroup) -> Tensor:
    """Forward: nothing. Backward: sums the gradient, since each rank uses `whole` for other work."""
    return _FanOut.apply(whole, group) if whole.requires_grad else whole


def join_shards(shard: Tensor, dim: int, sizes: Sequence[int], group: ProcessGroup) -> Tensor:
    """Forward: joins shards of any sizes in rank order. Backward: keeps the own slice."""
    return _JoinShards.apply(shard, dim, tuple(sizes), group)


class _SumOverGroup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, group: ProcessGroup) -> Tensor:
        ctx.group = group
        total = part.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return fan_out(gradient, ctx.group), None


class _FanOut(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, group: ProcessGroup) -> Tensor:
        ctx.group = group
        return whole.view_as(whole)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return sum_over_group(gradient, ctx.group), None


class _JoinShards(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shard: Tensor, dim: int, sizes: tuple[int, ...], group: ProcessGroup) -> Tensor:
        rank = group.rank()
        ctx.own_slice, ctx.group = (dim, sum(sizes[:rank]), sizes[rank]), group
        # gloo's all_gather takes equal sizes only.
        padded_shape = list(shard.shape)
        padded_shape[dim] = max(sizes)
        padded = shard.new_zeros(padded_shape)
        padded.narrow(dim, 0, sizes[rank]).copy_(shard)
        gathered = [torch.empty_like(padded) for _ in sizes]
        dist.all_gather(gathered, padded, group=group)
        return torch.cat([part.narrow(dim, 0, size) for part, size in zip(gathered, sizes, strict=True)], dim)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return fan_out(gradient, ctx.group).narrow(*ctx.own_slice), None, None, None
