"""Where autograd crosses between DTensors and the local op, with the layouts that gradients really have."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from hyper_parallel.core.layout import Layout
from hyper_parallel.core.shard.dtensors import Spec, layout_of, make_spec, placements_of, shard_of, wrap
from hyper_parallel.core.shard.outputs import Output
from hyper_parallel.core.shard.plans import Plan
from hyper_parallel.core.shard.versions import watched_shard, wrap_with_versions_of


@dataclass
class Gradients:
    """For each tensor of a call: its gradient's spec, the ranks that it is averaged over, and the axis on
    which its gradient is pending, if any. `obstacle` is why the call has no gradient at all."""

    specs: list[Spec]
    averaged_over: list[int]
    pending_axes: list[str | None]
    obstacle: tuple[str, str] | None


def gradient_layout(layout: Layout, output_layouts: Sequence[Layout]) -> Layout:
    """Split as the input is. Where ranks did different work with one replica, each holds a summand."""
    gradient = layout.with_splits(layout.splits)
    for axis in layout.alias_name:
        if layout.is_replicated_on(axis) and not all(out.is_replicated_on(axis) for out in output_layouts):
            gradient = gradient.with_partial(axis, "sum")
    return gradient


def plan_gradients(plan: Plan, tensors: Sequence[Tensor]) -> Gradients:
    outputs = [output.layout for output in plan.outputs]
    on_mesh = next(filter(None, map(layout_of, tensors)))
    inputs = [layout_of(tensor) or on_mesh.with_splits([()] * tensor.ndim) for tensor in tensors]
    layouts = [gradient_layout(layout, outputs) for layout in inputs]
    specs = [
        make_spec(plan.mesh, layout, tensor.shape, _contiguous_stride(tensor.shape), tensor.dtype)
        for layout, tensor in zip(layouts, tensors, strict=True)
    ]
    pending_axes = [next(iter(layout.pending), None) for layout in layouts]
    return Gradients(specs, list(map(_averaged_over, inputs)), pending_axes, _obstacle(inputs, outputs))


def check_differentiable(plan: Plan, tensors: Sequence[Tensor]) -> None:
    if plan.gradients.obstacle:
        raise plan.rule.refusal(*plan.gradients.obstacle)
    for number, axis in enumerate(plan.gradients.pending_axes):
        if axis and not isinstance(tensors[number], DTensor) and tensors[number].requires_grad:
            raise plan.rule.refusal(
                f"input {number + 1} is a plain tensor, and its gradient would be a pending sum on {axis!r}",
                "make it a DTensor",
            )


class Enter(torch.autograd.Function):
    """Forward: the local tensors. Backward: labels their gradients with their layouts.

    `plans` gets the call's plan before any backward pass, and `numbers` are the tensors' places in the call.
    """

    @staticmethod
    def forward(ctx: Any, plans: list[Plan], numbers: list[int], *tensors: DTensor) -> tuple[Tensor, ...]:
        ctx.plans, ctx.numbers = plans, numbers
        ctx.set_materialize_grads(False)
        return tuple(map(watched_shard, tensors))

    @staticmethod
    def backward(ctx: Any, *locals_: Tensor | None) -> tuple[DTensor | None, ...]:
        planned: Gradients = ctx.plans[0].gradients
        labelled: list[DTensor | None] = [None, None]
        for number, local, (receiver, _) in zip(ctx.numbers, locals_, ctx.next_functions, strict=True):
            if local is None:
                labelled.append(None)
                continue
            count = planned.averaged_over[number]
            local = (local if count == 1 else local * count).contiguous()
            # A leaf keeps a gradient that nothing else seems to hold, and later adds to it in place.
            if local._base is not None and not hasattr(receiver, "ruled_output"):
                local = local.clone()
            labelled.append(wrap(local, planned.specs[number]))
        return tuple(labelled)


class Leave(torch.autograd.Function):
    """Forward: wraps a local result. Backward: redistributes a gradient that is not split as the result."""

    @staticmethod
    def forward(ctx: Any, local: Tensor, output: Output, tensors: list[Tensor]) -> DTensor:
        ctx.ruled_output = output
        if output.base is not None:
            return output.wrap_alias(local.detach(), tensors)
        # The op may have saved its result.
        return wrap_with_versions_of(local, local.detach(), output.spec(local.dtype))

    @staticmethod
    def backward(ctx: Any, gradient: DTensor) -> tuple[Tensor, None, None]:
        return _local_gradient(gradient, ctx.ruled_output.layout), None, None


class Overwrite(torch.autograd.Function):
    """`Leave` for an op in place: the result, computed on a copy, becomes the target's values and history."""

    @staticmethod
    def forward(ctx: Any, target: DTensor, local: Tensor, output: Output) -> DTensor:
        ctx.ruled_output = output
        shard_of(target).copy_(local)
        ctx.mark_dirty(target)
        return target

    @staticmethod
    def backward(ctx: Any, gradient: DTensor) -> tuple[None, Tensor, None]:
        return None, _local_gradient(gradient, ctx.ruled_output.layout), None


# Past `Function.apply`, which spends a seventh of a call on functorch. Torch still refuses that.
enter = super(torch.autograd.Function, Enter).apply
leave = super(torch.autograd.Function, Leave).apply


def _local_gradient(gradient: DTensor, layout: Layout) -> Tensor:
    if torch.is_grad_enabled():
        raise NotImplementedError("layout rules give first derivatives only; pass create_graph=False")
    count = 1
    if layout.is_partial():  # every part of a sum has the whole gradient, and of an average its share
        count, layout = _averaged_over(layout), layout.with_splits(layout.splits)
    if gradient.placements != placements_of(layout):
        gradient = gradient.redistribute(placements=placements_of(layout))
    local = shard_of(gradient)
    # As a view, so that `Enter` can tell when the op only passed it on.
    return local.view_as(local) if count == 1 else (local / count).view_as(local)


def _obstacle(inputs: Sequence[Layout], outputs: Sequence[Layout]) -> tuple[str, str] | None:
    for layout in (*inputs, *outputs):
        for axis, reduction in layout.pending.items():
            if reduction in ("max", "min"):
                return (
                    f"the gradient of input depends on which rank of {axis!r} holds the {reduction}",
                    f"redistribute input to Replicate() on {axis!r} first, or detach it",
                )
    for axis in inputs[0].alias_name:
        if len({output.is_replicated_on(axis) for output in outputs}) > 1:
            return f"only some outputs are replicated on {axis!r}, so no input's gradient has a layout", (
                "use torch.no_grad()"
            )
    return None


def _averaged_over(layout: Layout) -> int:
    return math.prod(size for size, op in zip(layout.mesh_shape, layout.partial, strict=True) if op == "avg")


def _contiguous_stride(shape: Sequence[int]) -> list[int]:
    return [math.prod(max(size, 1) for size in shape[dim + 1 :]) for dim in range(len(shape))]
