"""Which rule serves which torch function."""

from collections.abc import Callable
from typing import Any

import torch

from hyper_parallel.core.shard.ops.parallel_elementwise import elementwise_rules
from hyper_parallel.core.shard.ops.parallel_inplace_scatter_value import InplaceScatterValueDistributedOp
from hyper_parallel.core.shard.ops.parallel_linear import LinearDistributedOp
from hyper_parallel.core.shard.ops.parallel_ops import DistributedOp
from hyper_parallel.core.shard.ops.parallel_sum import SumDistributedOp

_rules: dict[Callable[..., Any], DistributedOp] = {}


def register_rule(rule: DistributedOp, *functions: Callable[..., Any], replace: bool = False) -> None:
    """With no `functions`, it serves those of its name in `torch`, `Tensor` and `torch.nn.functional`."""
    if not isinstance(rule, DistributedOp):
        raise ValueError(f"rule={rule!r} is no instance of DistributedOp")
    if not functions:
        owners = (torch, torch.Tensor, torch.nn.functional)
        functions = tuple(getattr(owner, rule.op_name) for owner in owners if hasattr(owner, rule.op_name))
    if not functions:
        raise ValueError(f"torch has no function for op_name={rule.op_name!r}; pass the function to serve")
    if not replace and any(function in _rules for function in functions):
        raise ValueError(f"op_name={rule.op_name!r} already has a rule; pass replace=True to replace it")
    _rules.update(dict.fromkeys(functions, rule))


def rule_for(func: Callable[..., Any]) -> DistributedOp:
    if func not in _rules:
        name = getattr(func, "__name__", func)
        raise NotImplementedError(f"{name} has no layout rule; add one with register_rule")
    return _rules[func]


def ruled_ops() -> list[str]:
    """The names of the ops that have a rule, sorted."""
    return sorted({rule.op_name for rule in _rules.values()})


for _rule in (
    InplaceScatterValueDistributedOp("scatter_"),
    LinearDistributedOp("linear"),
    SumDistributedOp("sum"),
    *elementwise_rules(),
):
    register_rule(_rule)
