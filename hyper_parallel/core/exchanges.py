"""The communication under the differentiable collectives.

To `torch.compile` each is one opaque operator that runs the same code. So it stays inside the graph, and a
rank that has compiled a call still meets one that has not.
"""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.distributed_c10d import _resolve_process_group

from hyper_parallel.core.direct import from_each_rank, is_direct, undisturbed

Exchange = TypeVar("Exchange", bound=Callable[..., Tensor])


def _operator(parameters: str, shape_of: Callable[..., Any]) -> Callable[[Exchange], Exchange]:
    """For a function of a tensor, a group and `parameters`. `shape_of` gets the group's size in its place."""

    def register(function: Exchange) -> Exchange:
        def run(tensor: Tensor, group: Any, *others: Any) -> Tensor:
            return function(tensor, _resolve_process_group(group), *others).contiguous()

        def fake(tensor: Tensor, group: Any, *others: Any) -> Tensor:
            return tensor.new_empty(
                shape_of(list(tensor.shape), _resolve_process_group(group).size(), *others)
            )

        name, schema = (
            f"hyper_parallel::{function.__name__}",
            f"(Tensor tensor, str group{parameters}) -> Tensor",
        )
        operator = torch.library.custom_op(name, run, mutates_args=(), schema=schema)
        operator.register_fake(fake)
        # Ranks with unequal shards have different graphs, which the compiler might order differently.
        operator.register_effect(torch.library.EffectType.ORDERED)
        # Called from a frame that the compiler has given up on, the function must not be traced either.
        eager = torch.compiler.disable(function)

        def call(tensor: Tensor, group: ProcessGroup, *others: Any) -> Tensor:
            if torch.compiler.is_compiling():
                return operator(tensor, group.group_name, *others)
            return eager(tensor, group, *others)

        return cast(Exchange, call)

    return register


def _resized(shape: list[int], dim: int, size: int) -> list[int]:
    shape[dim] = size
    return shape


@_operator("", lambda shape, _: shape)
def all_reduce(part: Tensor, group: ProcessGroup) -> Tensor:
    if is_direct(part, group) and group.size() > 1:  # added in one order, so that all get the same bits
        return functools.reduce(torch.add, from_each_rank(part, group))
    total = part.clone(memory_format=torch.contiguous_format)
    with undisturbed(group) if part.is_cpu else nullcontext():
        dist.all_reduce(total, group=group)
    return total


@_operator(", int dim, SymInt[] sizes", lambda shape, _, dim, sizes: _resized(shape, dim, sum(sizes)))
def all_gather(padded: Tensor, group: ProcessGroup, dim: int, sizes: list[int]) -> Tensor:
    """Joins the first `sizes` along `dim` of the ranks' tensors, which have one shape."""
    parts = zip(from_each_rank(padded, group), sizes, strict=True)
    return torch.cat([part.narrow(dim, 0, size) for part, size in parts], dim)


@_operator(", int dim", lambda shape, ranks, dim: _resized(shape, dim, shape[dim] // ranks))
def reduce_scatter(part: Tensor, group: ProcessGroup, dim: int) -> Tensor:
    slices = [each.contiguous() for each in part.tensor_split(group.size(), dim)]
    total = torch.empty_like(slices[0])
    dist.reduce_scatter(total, slices, group=group)
    return total


@_operator(
    ", SymInt[] sent, SymInt[] received", lambda shape, _, __, received: _resized(shape, 0, sum(received))
)
def all_to_all(rows: Tensor, group: ProcessGroup, sent: list[int], received: list[int]) -> Tensor:
    arrived = rows.new_empty((sum(received), *rows.shape[1:]))
    dist.all_to_all_single(arrived, rows.contiguous(), received, sent, group=group)
    return arrived
