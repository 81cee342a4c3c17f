"""Which rule serves which torch function."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

from hyper_parallel.core.shard.errors import MissingRuleError
from hyper_parallel.core.shard.ops import (
    parallel_attention,
    parallel_casts,
    parallel_elementwise,
    parallel_indexing,
    parallel_lookups,
    parallel_losses,
    parallel_matmul,
    parallel_reductions,
    parallel_reshapes,
    parallel_scatters,
    parallel_slices,
    parallel_whole_lines,
)
from hyper_parallel.core.shard.ops.parallel_ops import DistributedOp

RULES: dict[Callable[..., Any], DistributedOp] = {}


def register_rule(rule: DistributedOp, *functions: Callable[..., Any], replace: bool = False) -> None:
    """With no `functions`, it serves those of its name in `torch`, `Tensor` and `torch.nn.functional`."""
    if not isinstance(rule, DistributedOp):
        raise ValueError(f"rule={rule!r} is no instance of DistributedOp")
    served = list(functions) or rule.torch_functions()
    if not served:
        raise ValueError(f"torch has no function for op_name={rule.op_name!r}; pass the function to serve")
    # A custom op reaches the block as one of its overloads.
    served += [getattr(op, name) for op in served if hasattr(op, "overloads") for name in op.overloads()]
    if not replace and any(function in RULES for function in served):
        raise ValueError(f"op_name={rule.op_name!r} already has a rule; pass replace=True to replace it")
    RULES.update(dict.fromkeys(served, rule))


def rule_for(func: Callable[..., Any]) -> DistributedOp:
    if func not in RULES:
        raise MissingRuleError(name_of(func))
    return RULES[func]


def ruled_functions() -> Mapping[Callable[..., Any], DistributedOp]:
    """A read-only view of every function that has a rule."""
    return MappingProxyType(RULES)


def name_of(func: Callable[..., Any]) -> str:
    name = getattr(func, "__name__", repr(func))
    return getattr(getattr(func, "__self__", None), "__name__", name) if name == "__get__" else name


for _family in (
    parallel_attention,
    parallel_casts,
    parallel_elementwise,
    parallel_indexing,
    parallel_lookups,
    parallel_losses,
    parallel_matmul,
    parallel_reductions,
    parallel_reshapes,
    parallel_scatters,
    parallel_slices,
    parallel_whole_lines,
):
    for _rule in _family.RULES:
        register_rule(_rule)
