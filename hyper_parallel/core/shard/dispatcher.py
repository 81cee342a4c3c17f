"""Runs one torch op on DTensors through its rule."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from hyper_parallel.core.layout import Layout
from hyper_parallel.core.shard import gradients
from hyper_parallel.core.shard.arguments import cache_key, map_tensors, tensors_in
from hyper_parallel.core.shard.dtensors import from_shard, layout_of
from hyper_parallel.core.shard.ops.parallel_ops import Args, DistributedOp, Kwargs
from hyper_parallel.core.shard.registry import rule_for

Value = TypeVar("Value")
Decision = tuple[tuple[Layout, ...], Callable[..., Any]]

_CACHE_LIMIT = 8192
_decisions: dict[Hashable, Decision] = {}
_shapes: dict[Hashable, list[torch.Size]] = {}


def dispatch(func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`func(*args, **kwargs)` on DTensors, with no communication.

    Raises ValueError, on every rank alike, for layouts that would need some, and NotImplementedError for an
    op with no rule.
    """
    rule = rule_for(func)
    if kwargs.get("out") is not None or kwargs.get("inplace"):
        raise rule.refusal("out= and inplace=True are not supported", "use the returned tensor")
    tensors = list(tensors_in((args, kwargs)))
    tracked = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    verdict = gradients.Verdict()
    call = (
        map_tensors(lambda each: gradients.enter(each, verdict), (args, kwargs))
        if tracked
        else (args, kwargs)
    )
    local_args, local_kwargs, cache_values = rule.preprocess(*call)
    layouts, local_op = _cached(
        _decisions, (rule, func, cache_values), lambda: _decide(rule, func, cache_values)
    )
    mesh = _common_mesh(rule, tensors)
    shapes = _cached(_shapes, (func, args, kwargs), lambda: _output_shapes(func, args, kwargs))
    verdict.output_layouts = layouts
    if tracked and not gradients.has_known_gradient(list(filter(None, map(layout_of, tensors))), layouts):
        raise rule.refusal(f"no gradient is known for outputs laid out as {layouts}", "use torch.no_grad()")

    if rule.in_place and not tracked:
        local_op(*local_args, **local_kwargs)
        torch.autograd.graph.increment_version(args[0])
        return args[0]
    if rule.in_place:  # on a copy: autograd must see the DTensor change, not its local tensor
        local_args = (local_args[0].clone(), *local_args[1:])
    local_result = local_op(*local_args, **local_kwargs)
    wrap = gradients.leave if tracked else from_shard
    outputs = zip(tensors_in(local_result), layouts, shapes, strict=True)
    wrapped = iter([wrap(local, mesh, layout, shape) for local, layout, shape in outputs])
    result = map_tensors(lambda _: next(wrapped), local_result)
    return _overwrite(args[0], result) if rule.in_place else result


def _overwrite(target: DTensor, result: DTensor) -> DTensor:
    target.copy_(result)
    # Earlier ops saved the local tensor, whose own version DTensor's dispatch leaves as it is.
    with torch.no_grad():
        torch.autograd.graph.increment_version(target.to_local())
    return target


def _decide(rule: DistributedOp, func: Callable[..., Any], cache_values: list[Any]) -> Decision:
    rule.check_pending(cache_values)  # also for a rule whose author never thought of them
    inferred = rule.infer_layout(cache_values)
    return inferred[0], rule.get_expand_impl(func, inferred, cache_values) or func


def _output_shapes(func: Callable[..., Any], args: Args, kwargs: Kwargs) -> list[torch.Size]:
    """Also raises torch's own error for whole shapes that don't fit, whatever this rank's shards do."""
    meta_args, meta_kwargs = map_tensors(
        lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"), (args, kwargs)
    )
    return [output.shape for output in tensors_in(func(*meta_args, **meta_kwargs))]


def _common_mesh(rule: DistributedOp, tensors: list[Tensor]) -> DeviceMesh:
    """Layouts know a mesh's shape and names, but not which ranks it holds."""
    meshes = [tensor.device_mesh for tensor in tensors if isinstance(tensor, DTensor)]
    if not meshes:
        raise rule.refusal("no argument is a DTensor", "call the op itself")
    for mesh in meshes:
        if mesh != meshes[0]:
            raise rule.refusal(f"the arguments are on different meshes, {meshes[0]} and {mesh}")
    if meshes[0].get_coordinate() is None:
        raise rule.refusal(f"this rank is not in {meshes[0]}")
    return meshes[0]


def _cached(cache: dict[Hashable, Value], depends_on: Any, compute: Callable[[], Value]) -> Value:
    key = cache_key(depends_on)
    value = cache.get(key)
    if value is None:
        if len(cache) >= _CACHE_LIMIT:
            cache.clear()
        value = cache[key] = compute()
    return value
