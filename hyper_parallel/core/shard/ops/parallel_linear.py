"""The rule for `torch.nn.functional.linear`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hyper_parallel.core.layout import Layout
from hyper_parallel.core.shard.dtensors import layout_of
from hyper_parallel.core.shard.ops.parallel_ops import (
    Args,
    DistributedOp,
    Inferred,
    Kwargs,
    Preprocessed,
    describe_split,
)

__all__ = ["LinearDistributedOp"]


class LinearDistributedOp(DistributedOp):
    """Splitting the input features leaves a pending sum, to which one rank adds the bias.

    `cache_values`: `[input_layout, weight_layout, bias_layout, mesh_coordinate]`; with no bias, only two.
    """

    sound_for = ("sum",)

    def preprocess(self, args: Args, kwargs: Kwargs) -> Preprocessed:
        call = self.bind(args, kwargs, ("input", "weight"), ("bias",))
        features, weight, bias = call["input"], call["weight"], call.get("bias")
        cache_values: list[Any] = [layout_of(features), layout_of(weight)]
        if bias is not None:
            if bias.shape != weight.shape[:1]:
                raise self.refusal(
                    f"bias has shape {tuple(bias.shape)}, and weight {tuple(weight.shape)}",
                    "give it one entry for each row of weight",
                )
            bias_layout = layout_of(bias)
            cache_values += [bias_layout, bias.device_mesh.get_coordinate() if bias_layout else None]
        return *self.localize((features, weight, bias), {}), cache_values

    def infer_layout(self, cache_values: Sequence[Any]) -> Inferred:
        named = dict(zip(("input", "weight", "bias"), cache_values, strict=False))
        features, weight, *bias = self.check_inputs(named)
        if features.ndim < 1 or weight.ndim != 2:
            raise self.refusal(
                f"input has {features.ndim} dimensions and weight {weight.ndim}",
                "the rule takes at least 1 and exactly 2",
            )
        *batch, contracted = features.splits
        rows, columns = weight.splits
        if contracted != columns:
            raise self.refusal(
                f"the last dimension of input is {describe_split(contracted)}, "
                f"but that of weight is {describe_split(columns)}",
                "redistribute one of them to match",
            )
        if bias:
            self._check_bias(bias[0], rows)
        summed = [*contracted, *features.pending, *weight.pending]
        return (self.output_layout(features, [*batch, rows], summed),), None

    def get_expand_impl(
        self, func: Callable[..., Any], infer_result: Inferred, cache_values: Sequence[Any]
    ) -> Callable[..., Any] | None:
        (output,), _ = infer_result
        coordinate = cache_values[3] if len(cache_values) > 3 else None
        if not coordinate or not any(at and op for at, op in zip(coordinate, output.partial, strict=True)):
            return None

        def without_bias(features: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
            # Zeros that stay in the graph, so that every rank has a part of the bias's gradient.
            return func(features, weight, torch.where(torch.zeros_like(bias, dtype=torch.bool), bias, 0))

        return without_bias

    def _check_bias(self, bias: Layout, rows: tuple[str, ...]) -> None:
        if bias.is_partial():
            raise self.pending_refusal("bias", bias, next(iter(bias.pending)))
        if bias.splits != (rows,):
            raise self.refusal(
                f"weight's rows are {describe_split(rows)}, but bias is {describe_split(bias.splits[0])}",
                "redistribute bias to match",
            )
