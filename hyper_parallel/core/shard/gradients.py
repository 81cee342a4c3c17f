"""Where autograd crosses between DTensors and the local op, with the layouts that gradients really have."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from hyper_parallel.core.layout import Layout
from hyper_parallel.core.shard.dtensors import from_shard, layout_of, placements_of


@dataclass
class Verdict:
    """Inputs are unwrapped before the rule has spoken, so their backward reads the outputs' layouts here."""

    output_layouts: Sequence[Layout] = ()


def enter(tensor: Tensor, verdict: Verdict) -> Tensor:
    """Forward: nothing. Backward: labels the local gradient with its layout."""
    return _Enter.apply(tensor, verdict) if isinstance(tensor, DTensor) and tensor.requires_grad else tensor


def leave(local: Tensor, mesh: DeviceMesh, layout: Layout, shape: torch.Size) -> DTensor:
    """Forward: wraps a local result. Backward: redistributes a gradient that is not split as the result."""
    return _Leave.apply(local, mesh, layout, shape)


def gradient_layout(layout: Layout, output_layouts: Sequence[Layout]) -> Layout:
    """Split as the input is. Where ranks did different work with one replica, each holds a summand."""
    gradient = layout.with_splits(layout.splits)
    for axis in layout.alias_name:
        if layout.is_replicated_on(axis) and not all(out.is_replicated_on(axis) for out in output_layouts):
            gradient = gradient.with_partial(axis, "sum")
    return gradient


def has_known_gradient(input_layouts: Sequence[Layout], output_layouts: Sequence[Layout]) -> bool:
    """`gradient_layout` holds for pending sums only, and if on each axis all outputs or none are replicas."""
    only_sums = all(op == "sum" for each in (*input_layouts, *output_layouts) for op in each.pending.values())
    replicated = {tuple(map(out.is_replicated_on, out.alias_name)) for out in output_layouts}
    return only_sums and len(replicated) <= 1


class _Enter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: DTensor, verdict: Verdict) -> DTensor:
        ctx.layout, ctx.verdict = layout_of(tensor), verdict
        local = tensor.to_local().detach()
        return DTensor.from_local(
            local, tensor.device_mesh, tensor.placements, shape=tensor.shape, stride=tensor.stride()
        )

    @staticmethod
    def backward(ctx: Any, gradient: DTensor) -> tuple[DTensor, None]:
        layout = gradient_layout(ctx.layout, ctx.verdict.output_layouts)
        return from_shard(gradient.to_local(), gradient.device_mesh, layout, gradient.shape), None


class _Leave(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, mesh: DeviceMesh, layout: Layout, shape: torch.Size) -> DTensor:
        ctx.layout = layout
        return from_shard(local.detach(), mesh, layout, shape)

    @staticmethod
    def backward(ctx: Any, gradient: DTensor) -> tuple[Tensor, None, None, None]:
        if torch.is_grad_enabled():
            raise NotImplementedError("layout rules give first derivatives only; pass create_graph=False")
        # Every summand of a pending sum has the whole gradient.
        wanted = placements_of(ctx.layout.with_splits(ctx.layout.splits))
        if gradient.placements != wanted:
            gradient = gradient.redistribute(placements=wanted)
        return gradient.to_local(), None, None, None
