"""The rule for `sum`."""

from collections.abc import Sequence
from typing import Any

from hyper_parallel.core.shard.dtensors import layout_of
from hyper_parallel.core.shard.ops.parallel_ops import Args, DistributedOp, Inferred, Kwargs, Preprocessed

__all__ = ["SumDistributedOp"]


class SumDistributedOp(DistributedOp):
    """A split dimension leaves a pending sum. `cache_values`: `[input_layout, dim, keepdim, dtype]`."""

    sound_for = ("sum",)

    def preprocess(self, args: Args, kwargs: Kwargs) -> Preprocessed:
        call = self.bind(args, kwargs, ("input",), ("dim", "keepdim", "dtype"))
        options = [call.get("dim"), call.get("keepdim", False), call.get("dtype")]
        return *self.localize(args, kwargs), [layout_of(call["input"]), *options]

    def infer_layout(self, cache_values: Sequence[Any]) -> Inferred:
        (layout,) = self.check_inputs({"input": cache_values[0]})
        dim, keepdim, dtype = cache_values[1:]
        if layout.is_partial() and dtype is not None and not (dtype.is_floating_point or dtype.is_complex):
            axis = next(iter(layout.pending))
            raise self.pending_refusal("input", layout, axis, but=f"dtype={dtype} would round each part")
        listed = dim if isinstance(dim, tuple | list) else [] if dim is None else [dim]
        # To torch, an empty list means all of them.
        reduced = {self.normalize_dim(each, layout.ndim) for each in listed} or set(range(layout.ndim))
        splits, summed = [], list(layout.pending)
        for number, axes in enumerate(layout.splits):
            if number not in reduced:
                splits.append(axes)
                continue
            summed += axes
            if keepdim:
                splits.append(())
        return (self.output_layout(layout, splits, summed),), None
