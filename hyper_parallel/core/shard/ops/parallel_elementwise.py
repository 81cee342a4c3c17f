"""Ops that work element by element, with broadcasting."""

from typing import Any

import torch
from torch import Tensor

from hyper_parallel.core.layout import Layout
from hyper_parallel.core.shard.errors import LayoutError
from hyper_parallel.core.shard.operands import Operand
from hyper_parallel.core.shard.ops.function_rules import Infer, rules
from hyper_parallel.core.shard.ops.labels import broadcast
from hyper_parallel.core.shard.ops.parallel_ops import DistributedOp
from hyper_parallel.core.shard.ops.pending import Passage, increasing, linear, selects


def nonlinear(input: Any, other: Any = None, *others: Any, **options: Any) -> Layout:
    return broadcast([input, other, others, options])


def _rising(input: Operand, inplace: bool = False) -> Layout:
    return broadcast(input, increasing(input))


def _neg(input: Operand) -> Layout:
    return broadcast(input, linear(input))


def _scaled(term: Any, factor: Any) -> list[Passage]:
    return increasing(term) if isinstance(factor, int | float) and factor > 0 else []


def _add(input: Any, other: Any, *, alpha: Any = 1) -> Layout:
    return broadcast([input, other, alpha], linear(input, other) + increasing(input) + _scaled(other, alpha))


def _sub(input: Any, other: Any, *, alpha: Any = 1) -> Layout:
    return broadcast([input, other, alpha], linear(input, other) + increasing(input))


def _rsub(input: Any, other: Any, *, alpha: Any = 1) -> Layout:
    return broadcast([input, other, alpha], linear(input, other))


def _mul(input: Any, other: Any) -> Layout:
    return broadcast([input, other], linear(input) + linear(other) + _scaled(input, other))


def _div(input: Any, other: Any, *, rounding_mode: str | None = None) -> Layout:
    return broadcast([input, other], ([] if rounding_mode else linear(input)) + _scaled(input, other))


def _pow(input: Any, exponent: Any) -> Layout:
    return broadcast([input, exponent])


def maximum(input: Operand, other: Operand) -> Layout:
    return broadcast([input, other], [Passage("max", (input, other)), *increasing(input, other)])


def minimum(input: Operand, other: Operand) -> Layout:
    return broadcast([input, other], [Passage("min", (input, other)), *increasing(input, other)])


def _clamp(input: Operand, min: Any = None, max: Any = None) -> Layout:
    return broadcast([input, min, max], increasing(input))


def _lerp(input: Operand, end: Operand, weight: Any) -> Layout:
    return broadcast([input, end, weight], linear(input, end))


def _addcmul(input: Operand, tensor1: Operand, tensor2: Operand, *, value: Any = 1) -> Layout:
    return broadcast([input, tensor1, tensor2, value], linear(input, tensor1) + linear(input, tensor2))


def _addcdiv(input: Operand, tensor1: Operand, tensor2: Operand, *, value: Any = 1) -> Layout:
    return broadcast([input, tensor1, tensor2, value], linear(input, tensor1))


def _where(condition: Operand, input: Any, other: Any) -> Layout:
    return broadcast([condition, input, other], selects(input, other))


def _where_method(input: Operand, condition: Operand, other: Any) -> Layout:
    return _where(condition, input, other)


def _masked_fill(input: Operand, mask: Operand, value: Any) -> Layout:
    return broadcast([input, mask, value], selects(input, value))


def _dropout(input: Operand, p: float = 0.5, training: bool = True, inplace: bool = False) -> Layout:
    if training and p:
        raise LayoutError(
            f"with p={p}, whether replicas of input stay alike would depend on the ranks' random states",
            "call it in eval mode, or on to_local()",
        )
    return broadcast(input, selects(input))


def _with_in_place(infer: Infer, names: str) -> list[DistributedOp]:
    in_place = [f"{name}_" for name in names.split() if hasattr(Tensor, f"{name}_")]
    return rules(infer, f"{names} {' '.join(in_place)}")


RULES = [
    *_with_in_place(
        nonlinear,
        """abs cos sin tan log log1p log2 sqrt rsqrt square reciprocal sign round nan_to_num isnan isinf
        isfinite gelu silu mish elu leaky_relu softplus logsigmoid atan2 remainder floor_divide
        eq ne lt le gt ge logical_and logical_or logical_xor logical_not
        bitwise_and bitwise_or bitwise_xor bitwise_not""",
    ),
    *rules(nonlinear, "__eq__ __and__ __or__ __xor__ __iand__ __ior__ __ixor__ __invert__", [Tensor]),
    *rules(nonlinear, "__pow__ __ipow__ __rpow__ __rdiv__ __floordiv__ __rfloordiv__ __rmod__", [Tensor]),
    *_with_in_place(_rising, "exp expm1 erf sigmoid tanh relu floor ceil"),
    *_with_in_place(_neg, "neg positive"),
    *_with_in_place(_add, "add"),
    *_with_in_place(_sub, "sub"),
    *rules(_rsub, "rsub __rsub__"),
    *_with_in_place(_mul, "mul"),
    *_with_in_place(_div, "div true_divide"),
    *_with_in_place(_pow, "pow"),
    *rules(maximum, "maximum"),
    *rules(minimum, "minimum"),
    *_with_in_place(_clamp, "clamp clip clamp_min clamp_max"),
    *_with_in_place(_lerp, "lerp"),
    *_with_in_place(_addcmul, "addcmul"),
    *_with_in_place(_addcdiv, "addcdiv"),
    *rules(_where, "where", [torch]),
    *rules(_where_method, "where", [Tensor]),
    *_with_in_place(_masked_fill, "masked_fill"),
    *rules(_dropout, "dropout", [torch.nn.functional]),
]
