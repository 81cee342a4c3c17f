"""Torch ops on DTensors by rule: the right answer with no communication, or a refusal."""

from hyper_parallel.core.shard.dispatcher import dispatch
from hyper_parallel.core.shard.dtensors import layout_of
from hyper_parallel.core.shard.errors import LayoutError, MissingRuleError
from hyper_parallel.core.shard.ops.parallel_ops import DistributedOp
from hyper_parallel.core.shard.registry import register_rule, rule_for, ruled_functions
from hyper_parallel.core.shard.strict import strict_layouts

__all__ = [
    "DistributedOp",
    "LayoutError",
    "MissingRuleError",
    "dispatch",
    "layout_of",
    "register_rule",
    "rule_for",
    "ruled_functions",
    "strict_layouts",
]
