"""Losses. Over a split batch, a sum or a mean is left as a pending sum."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hyper_parallel.core.shard.errors import LayoutError, must_gather
from hyper_parallel.core.shard.operands import Operand, operands_in
from hyper_parallel.core.shard.ops.function_rules import Verdict, rules
from hyper_parallel.core.shard.ops.labels import WHOLE, Label, Labelled, aligned, follow


def _loss(inputs: Sequence[Labelled], terms: Sequence[Label], count: int, options: dict[str, Any]) -> Verdict:
    """`terms` labels the `count` losses that the op may reduce."""
    if options.get("size_average") is not None or options.get("reduce") is not None:
        raise LayoutError("size_average or reduce is set", "pass reduction instead")
    reduction = options.get("reduction", "mean")
    layout = follow(inputs, terms if reduction == "none" else [])
    if reduction != "mean" or not layout.is_partial():
        return Verdict(layout)

    def share(func: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        losses = func(*args, **kwargs | {"reduction": "none"})
        # In half precision, the sum could overflow where the mean doesn't.
        return (losses.sum(dtype=torch.promote_types(losses.dtype, torch.float32)) / count).to(losses.dtype)

    return Verdict(layout, share)


def _elementwise_loss(input: Operand, target: Operand, **options: Any) -> Verdict:
    operands = list(operands_in([input, target, options]))
    shape = torch.broadcast_shapes(*(operand.shape for operand in operands))
    return _loss(
        [(each, aligned(each.ndim)) for each in operands], aligned(len(shape)), math.prod(shape), options
    )


def _unweighted_loss(input: Operand, target: Operand, *, weight: Any = None, **options: Any) -> Verdict:
    if weight is not None:
        raise LayoutError("weight is set", "multiply the losses of reduction='none' by it")
    return _elementwise_loss(input, target, **options)


def _class_loss(input: Operand, target: Operand, weight: Operand | None = None, **options: Any) -> Verdict:
    classes = min(1, input.ndim - 1)
    labels = [WHOLE if dim == classes else f"dimension {dim}" for dim in range(input.ndim)]
    terms = [label for label in labels if label is not WHOLE]
    by_probabilities = target.ndim == input.ndim
    inputs: list[Labelled] = [(input, labels), (target, labels if by_probabilities else terms)]
    inputs += [(weight, [WHOLE])] if weight else []
    count = math.prod(size for dim, size in enumerate(input.shape) if dim != classes)
    verdict = _loss(inputs, terms, count, options)
    if verdict.local and not by_probabilities:
        dim = next(dim for dim in range(target.ndim) if target.axes_on(dim))
        problem = must_gather(
            target.name, dim, target.axes_on(dim), "a mean counts every rank's targets"
        ).problem
        raise LayoutError(problem, "use reduction='sum', and divide by the number of targets")
    return verdict


RULES = [
    *rules(_unweighted_loss, "mse_loss l1_loss smooth_l1_loss huber_loss", [torch.nn.functional]),
    *rules(_elementwise_loss, "binary_cross_entropy_with_logits", [torch.nn.functional]),
    *rules(_class_loss, "cross_entropy nll_loss"),
]
