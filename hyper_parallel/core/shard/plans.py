"""All that the dispatcher works out once for a kind of call."""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from hyper_parallel.core.layout import Layout
from hyper_parallel.core.shard.arguments import Args, Kwargs, cache_key, map_tensors, tensors_in
from hyper_parallel.core.shard.dtensors import CACHE_LIMIT, layout_of
from hyper_parallel.core.shard.errors import describe_split
from hyper_parallel.core.shard.ops.parallel_ops import DistributedOp
from hyper_parallel.core.shard.outputs import Output, plan_output

Decision = tuple[tuple[Layout, ...], Callable[..., Any]]
Value = TypeVar("Value")

# The meta tensors that went into an op and came out. Some ops take a millisecond on them.
_wholes: dict[Hashable, tuple[list[Tensor], Any]] = {}


@dataclass
class Plan:
    """`returns_input`: the op has nothing to do, as `contiguous` often has.

    `may_skip_a_copy`: the input is strided, and a shard of it may happen not to be.
    """

    rule: DistributedOp
    local_op: Callable[..., Any]
    mesh: DeviceMesh
    outputs: list[Output]
    in_place: bool
    returns_none: bool
    returns_input: bool
    may_skip_a_copy: bool
    # Filled in by the first call that needs gradients.
    gradients: Any = None


def remember(cache: dict[Hashable, Value], key: Hashable, value: Value) -> Value:
    if len(cache) >= CACHE_LIMIT:
        cache.clear()
    cache[key] = value
    return value


def decide(rule: DistributedOp, func: Callable[..., Any], cache_values: list[Any]) -> Decision:
    rule.check_pending(cache_values)  # also for a rule whose author never thought of them
    inferred = rule.infer_layout(cache_values)
    if not isinstance(inferred[0], tuple | list) or not all(isinstance(each, Layout) for each in inferred[0]):
        raise RuntimeError(f"{rule.op_name}: its rule gives {inferred[0]!r}, which is no tuple of layouts")
    return tuple(inferred[0]), rule.get_expand_impl(func, inferred, cache_values) or func


def make_plan(
    rule: DistributedOp, func: Callable[..., Any], args: Args, kwargs: Kwargs, decision: Decision
) -> Plan:
    """Also raises torch's own error for whole shapes that don't fit, whatever this rank's shards do."""
    layouts, local_op = decision
    tensors = list(tensors_in((args, kwargs)))
    mesh = common_mesh(rule, tensors)
    key = (rule, func, cache_key((args, kwargs)))
    with torch.inference_mode(False):  # whose tensors know neither their versions nor their bases
        inputs, result = _wholes.get(key) or remember(
            _wholes, key, _run_whole(rule, func, args, kwargs, mesh.device_type)
        )
    in_place = rule.in_place or inputs[0]._version > 0
    if in_place:
        _check_target(rule, args, tensors[0], layouts[0])
    wholes = inputs[:1] if in_place else list(tensors_in(result))
    if len(wholes) != len(layouts):
        raise RuntimeError(f"{rule.op_name}: its rule gives {len(layouts)} layouts for {len(wholes)} outputs")
    outputs = [plan_output(rule, mesh, *each, tensors, inputs) for each in zip(layouts, wholes, strict=True)]
    return Plan(
        rule,
        local_op,
        mesh,
        outputs,
        in_place,
        returns_none=result is None,
        returns_input=result is inputs[0] and not in_place and layouts[0] == layout_of(tensors[0]),
        may_skip_a_copy=not inputs[0].is_contiguous(),
    )


def common_mesh(rule: DistributedOp, tensors: Sequence[Tensor]) -> DeviceMesh:
    """Layouts know a mesh's shape and names, but not which ranks it holds."""
    meshes = [tensor.device_mesh for tensor in tensors if isinstance(tensor, DTensor)]
    if not meshes:
        raise rule.refusal("no argument is a DTensor", "call the op itself")
    for mesh in meshes:
        if mesh is not meshes[0] and mesh != meshes[0]:
            raise rule.refusal(f"the arguments are on different meshes, {meshes[0]} and {mesh}")
    if meshes[0].get_coordinate() is None:
        raise rule.refusal(f"this rank is not in {meshes[0]}")
    return meshes[0]


def _run_whole(
    rule: DistributedOp, func: Callable[..., Any], args: Args, kwargs: Kwargs, device_type: str
) -> tuple[list[Tensor], Any]:
    def run(float_dtype: torch.dtype | None) -> tuple[list[Tensor], Any]:
        call = map_tensors(functools.partial(_meta_like, float_dtype=float_dtype), (args, kwargs))
        return list(tensors_in(call)), rule.run_on_meta(func, *call)

    try:
        return run(None)
    except RuntimeError:
        if not torch.is_autocast_enabled(device_type):
            raise
        return run(torch.get_autocast_dtype(device_type))  # which autocast doesn't do for meta tensors


def _meta_like(tensor: Tensor, float_dtype: torch.dtype | None) -> Tensor:
    dtype = float_dtype if float_dtype and tensor.is_floating_point() else tensor.dtype
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=dtype, device="meta")


def _check_target(rule: DistributedOp, args: Args, target: Tensor, wanted: Layout) -> None:
    """An op in place can't change its target's layout."""
    if not args or args[0] is not target:
        raise rule.refusal("input is changed in place", "pass it as the first positional argument")
    held = layout_of(target)
    if held is None:
        raise rule.refusal("input is a plain tensor, and is changed in place", "make it a DTensor")
    for axis in held.alias_name:
        before, after = _role(held, axis), _role(wanted, axis)
        if before != after:
            raise rule.refusal(
                f"input is changed in place, and on {axis!r} it is {before} but would become {after}",
                "use the form that returns a new tensor",
            )


def _role(layout: Layout, axis: str) -> str:
    if (dim := layout.dim_split_by(axis)) is not None:
        return f"{describe_split(layout.splits[dim])} along dimension {dim}"
    return f"a pending {layout.pending[axis]}" if axis in layout.pending else "replicated"
