"""Runs one torch op on DTensors through its rule."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from hyper_parallel.core.shard import gradients
from hyper_parallel.core.shard.arguments import Args, Kwargs, cache_key, map_tensors, tensors_in, unwrap
from hyper_parallel.core.shard.dtensors import shard_of, wrap
from hyper_parallel.core.shard.ops.parallel_ops import DistributedOp
from hyper_parallel.core.shard.outputs import Output
from hyper_parallel.core.shard.plans import Decision, Plan, common_mesh, decide, make_plan, remember
from hyper_parallel.core.shard.registry import rule_for
from hyper_parallel.core.shard.versions import watched_shard

_decisions: dict[Hashable, Decision] = {}
_plans: dict[Hashable, Plan] = {}

# Set on a view and on its base, which autograd alone would refuse only at the view's next use.
_SHARES_MEMORY = "_hyper_parallel_shares_memory"
# The same, where the local op had to copy, so that a write to one would not reach the other.
_ONLY_SEEMS_SHARED = "_hyper_parallel_only_seems_shared"


def dispatch(func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`func(*args, **kwargs)` with no communication. With no DTensor among them, it is the plain call.

    Raises LayoutError, on every rank alike, for layouts that would need some, and MissingRuleError for an
    op with no rule.
    """
    return run_rule(rule_for(func), func, args, kwargs)


def run_rule(rule: DistributedOp, func: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
    key: list[Any] = [rule, func]
    tensors: list[Tensor] = []
    local_args: Sequence[Any] = unwrap(args, key, tensors)
    local_kwargs = kwargs
    if kwargs:
        key += kwargs
        local_kwargs = dict(zip(kwargs, unwrap(kwargs.values(), key, tensors), strict=True))
    plan = _plans.get(tuple(key))
    if plan is None and not any(isinstance(tensor, DTensor) for tensor in tensors):
        return func(*args, **kwargs)
    tracked = False
    if torch.is_grad_enabled():
        for tensor in tensors:
            tracked = tracked or tensor.requires_grad

    plans: list[Plan] = []
    if plan is None:
        if kwargs.get("out") is not None:
            raise rule.refusal("out= is not supported", "use the returned tensor")
        common_mesh(rule, tensors)
        if (variant := rule.variant_for(args, kwargs)) is not rule:
            return run_rule(variant, func, args, kwargs)
        if not rule.has_own_preprocess:
            decision = decide(rule, func, rule.preprocess(args, kwargs)[2])
            plan = remember(_plans, tuple(key), make_plan(rule, func, args, kwargs, decision))
    if plan is None:
        call = _rewrapped(args, kwargs, tensors, _enter(tensors, plans)) if tracked else (args, kwargs)
        local_args, local_kwargs, cache_values = rule.preprocess(*call)
        plan = _plan_from(rule, func, args, kwargs, tuple(key), cache_values)
    elif plan.returns_input:
        return tensors[0]
    elif tracked:
        local_args, local_kwargs = _replaced(args, kwargs, _enter(tensors, plans))

    if tracked:
        plans.append(plan)
        plan.gradients = plan.gradients or gradients.plan_gradients(plan, tensors)
    if plan.in_place:
        _run_in_place(plan, local_args, local_kwargs, tensors, tracked)
        return None if plan.returns_none else tensors[0]
    result = plan.local_op(*local_args, **local_kwargs)
    if isinstance(result, Tensor):
        return _wrap(result, plan.outputs[0], plan, tensors, tracked)
    if not plan.outputs:
        return result
    outputs = zip(tensors_in(result), plan.outputs, strict=True)
    wrapped = iter([_wrap(local, output, plan, tensors, tracked) for local, output in outputs])
    return map_tensors(lambda _: next(wrapped), result)


def _plan_from(
    rule: DistributedOp,
    func: Callable[..., Any],
    args: Args,
    kwargs: Kwargs,
    key: Hashable,
    values: list[Any],
) -> Plan:
    """For a rule with a `preprocess` of its own, which says what its verdict depends on."""
    depends_on = (rule, func, cache_key(values))
    if plan := _plans.get((key, depends_on)):
        return plan
    decision = _decisions.get(depends_on) or remember(_decisions, depends_on, decide(rule, func, values))
    return remember(_plans, (key, depends_on), make_plan(rule, func, args, kwargs, decision))


def _enter(tensors: list[Tensor], plans: list[Plan]) -> list[Tensor]:
    """The local tensors, joined to the DTensors' autograd graph."""
    locals_, numbers = list(tensors), []
    for number, tensor in enumerate(tensors):
        if isinstance(tensor, DTensor):
            if tensor.requires_grad:
                numbers.append(number)
            else:
                locals_[number] = watched_shard(tensor)
    if numbers:
        entered = gradients.enter(plans, numbers, *[tensors[number] for number in numbers])
        for number, local in zip(numbers, entered, strict=True):
            locals_[number] = local
    return locals_


def _replaced(args: Args, kwargs: Kwargs, tensors: list[Tensor]) -> tuple[Args, Kwargs]:
    for arg in args[: len(tensors)]:
        if not isinstance(arg, Tensor):
            break
    else:  # most calls begin with their tensors
        if len(args) >= len(tensors):
            return (*tensors, *args[len(tensors) :]), kwargs
    remaining = iter(tensors)
    return map_tensors(lambda _: next(remaining), (args, kwargs))


def _rewrapped(args: Args, kwargs: Kwargs, tensors: list[Tensor], locals_: list[Tensor]) -> Any:
    """The call on DTensors whose `to_local()` leads to `locals_`."""
    wrapped = [
        DTensor.from_local(local, like.device_mesh, like.placements, shape=like.shape, stride=like.stride())
        if isinstance(like, DTensor)
        else like
        for like, local in zip(tensors, locals_, strict=True)
    ]
    return _replaced(args, kwargs, wrapped)


def _wrap(local: Tensor, output: Output, plan: Plan, tensors: list[Tensor], tracked: bool) -> DTensor:
    if local.shape != output.own_shape:
        raise RuntimeError(
            f"{plan.rule.op_name}: its rule gives {output.layout} for a result of shape {tuple(output.shape)}"
            f", of which this rank holds {output.own_shape}, but the local op gave {tuple(local.shape)}"
        )
    if output.base is None:
        if output.is_contiguous:
            local = local.contiguous()
        if plan.may_skip_a_copy and local.untyped_storage() is _storage_of(tensors[0]):
            local = local.clone()
    if tracked and local.requires_grad:
        gradients.check_differentiable(plan, tensors)
        result = gradients.leave(local, output, tensors)
    elif output.base is None:
        return wrap(local, output.spec(local.dtype))
    else:
        result = output.wrap_alias(local, tensors)
    if output.base is not None:
        base = tensors[output.base]
        if output.is_view:
            vars(result)[_SHARES_MEMORY] = vars(base)[_SHARES_MEMORY] = True
        if _ONLY_SEEMS_SHARED in vars(base) or (
            local.numel() and local.untyped_storage() is not _storage_of(base)
        ):
            vars(result)[_ONLY_SEEMS_SHARED] = vars(base)[_ONLY_SEEMS_SHARED] = True
    return result


def _storage_of(tensor: Tensor) -> torch.UntypedStorage:
    return (shard_of(tensor) if isinstance(tensor, DTensor) else tensor).untyped_storage()


def _run_in_place(
    plan: Plan, local_args: Sequence[Any], local_kwargs: Kwargs, tensors: list[Tensor], tracked: bool
) -> None:
    target = tensors[0]
    if _ONLY_SEEMS_SHARED in vars(target):
        raise plan.rule.refusal(
            "input should share memory with another tensor, but its shard's strides forced a copy",
            "clone it before you take the view",
        )
    if not tracked:
        plan.local_op(*local_args, **local_kwargs)
        torch.autograd.graph.increment_version(target)
        return
    if target.is_leaf and target.requires_grad:
        raise RuntimeError(f"{plan.rule.op_name}: a leaf that requires grad is changed in place")
    if _SHARES_MEMORY in vars(target) or target._base is not None:
        raise plan.rule.refusal(
            "input is a view or has been viewed, and the other's gradient would miss a change in place",
            "clone it first, or use the form that returns a new tensor",
        )
    # On a copy, since autograd must see the DTensor change and not its local tensor.
    changed = local_args[0].clone()
    plan.local_op(changed, *local_args[1:], **local_kwargs)
    if changed.requires_grad:
        gradients.check_differentiable(plan, tensors)
    gradients.Overwrite.apply(target, changed, plan.outputs[0])
