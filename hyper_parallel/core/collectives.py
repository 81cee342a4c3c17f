"""Collectives that autograd sees. None of them changes its input.

They follow the tensor-parallel convention: a tensor that is the same on all ranks has its whole gradient
on each of them. Each backward is written with the others, so that second derivatives are right too.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from hyper_parallel.core.cuts import padded
from hyper_parallel.core.exchanges import all_gather, all_reduce, all_to_all, reduce_scatter


def sum_over_group(part: Tensor, group: ProcessGroup) -> Tensor:
    """Forward: the sum of the ranks' parts. Backward: nothing."""
    return _SumOverGroup.apply(part, group) if torch.is_grad_enabled() else all_reduce(part, group)


def fan_out(whole: Tensor, group: ProcessGroup) -> Tensor:
    """Forward: nothing. Backward: sums the gradient, since each rank uses `whole` for other work."""
    return _FanOut.apply(whole, group) if whole.requires_grad else whole


def join_shards(shard: Tensor, dim: int, sizes: Sequence[int], group: ProcessGroup) -> Tensor:
    """Forward: joins shards of any sizes in rank order. Backward: keeps the own slice."""
    return _JoinShards.apply(shard, dim, tuple(sizes), group)


def own_shard(whole: Tensor, dim: int, sizes: Sequence[int], group: ProcessGroup) -> Tensor:
    """Forward: a copy of the own slice, so that `whole` can be freed. Backward: joins the shards."""
    return _OwnShard.apply(whole, dim, tuple(sizes), group)


def share_shards(shard: Tensor, dim: int, group: ProcessGroup) -> Tensor:
    """Forward: joins equal shards, which each rank uses for other work. Backward: `sum_to_shards`."""
    return _ShareShards.apply(shard, dim, group)


def sum_to_shards(part: Tensor, dim: int, group: ProcessGroup) -> Tensor:
    """Forward: the own one of equal slices of the sum of the ranks' parts. Backward: `share_shards`."""
    return _SumToShards.apply(part, dim, group)


def exchange(rows: Tensor, sent: Sequence[int], received: Sequence[int], group: ProcessGroup) -> Tensor:
    """Forward: sends each rank its count of rows, and joins what they send. Backward: the way back."""
    return _Exchange.apply(rows, list(sent), list(received), group)


def scale_gradient(tensor: Tensor, factor: float) -> Tensor:
    """Forward: nothing. Backward: multiplies the gradient."""
    return _ScaleGradient.apply(tensor, factor) if tensor.requires_grad and factor != 1 else tensor


class _SumOverGroup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, group: ProcessGroup) -> Tensor:
        ctx.group = group
        return all_reduce(part, group)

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
        return all_gather(padded(shard, max(sizes), dim), group, dim, list(sizes))  # gloo takes equal sizes

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return fan_out(gradient, ctx.group).narrow(*ctx.own_slice), None, None, None


class _OwnShard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, dim: int, sizes: tuple[int, ...], group: ProcessGroup) -> Tensor:
        ctx.joining, rank = (dim, sizes, group), group.rank()
        return whole.narrow(dim, sum(sizes[:rank]), sizes[rank]).clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return join_shards(gradient, *ctx.joining), None, None, None


class _ShareShards(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shard: Tensor, dim: int, group: ProcessGroup) -> Tensor:
        ctx.along = (dim, group)
        return all_gather(shard, group, dim, [shard.shape[dim]] * group.size())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return sum_to_shards(gradient, *ctx.along), None, None


class _SumToShards(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, dim: int, group: ProcessGroup) -> Tensor:
        ctx.along = (dim, group)
        return reduce_scatter(part, group, dim)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return share_shards(gradient, *ctx.along), None, None


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: ProcessGroup) -> Tensor:
        ctx.way_back = (received, sent, group)
        return all_to_all(rows, group, sent, received)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return exchange(gradient, *ctx.way_back), None, None, None


class _ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, factor: float) -> Tensor:
        ctx.factor = factor
        # Not a view, which the caller could not change in place.
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * ctx.factor, None
