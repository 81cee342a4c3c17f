"""The rule for `Tensor.scatter_(dim, index, value)`."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from hyper_parallel.core.layout import Layout, is_integer
from hyper_parallel.core.shard.arguments import Args, Kwargs
from hyper_parallel.core.shard.dtensors import layout_of
from hyper_parallel.core.shard.errors import describe_split
from hyper_parallel.core.shard.ops.parallel_ops import DistributedOp, Inferred, Preprocessed

__all__ = ["InplaceScatterValueDistributedOp"]


class InplaceScatterValueDistributedOp(DistributedOp):
    """Each rank writes its own lines along `dim`. `cache_values`: `[input_layout, index_layout, dim]`."""

    def preprocess(self, args: Args, kwargs: Kwargs) -> Preprocessed:
        call = self.bind(args, kwargs, ("input", "dim", "index", "value"), ("reduce",))
        target, dim, index, value = (call.pop(name) for name in ("input", "dim", "index", "value"))
        if isinstance(value, Tensor):
            raise self.refusal(f"value is a tensor of shape {tuple(value.shape)}", "pass a number")
        input_layout, index_layout = layout_of(target), layout_of(index)
        # Other mismatches are for infer_layout to name.
        if input_layout and index_layout and input_layout.splits == index_layout.splits and is_integer(dim):
            for other in range(target.ndim):
                if dim not in (other, other - target.ndim):
                    self._check_shards_line_up(input_layout, other, target.shape[other], index.shape[other])
        local_args, local_kwargs = self.localize((target, dim, index, value), call)
        return local_args, local_kwargs, [input_layout, index_layout, dim]

    def infer_layout(self, cache_values: Sequence[Any]) -> Inferred:
        target, index = self.check_inputs({"input": cache_values[0], "index": cache_values[1]})
        dim = self.normalize_dim(cache_values[2], target.ndim)
        if target.ndim != index.ndim:
            raise self.refusal(f"input has {target.ndim} dimensions, but index has {index.ndim}")
        self.check_whole_along(dim, "input", target)
        self.check_whole_along(dim, "index", index)
        for other, (ours, theirs) in enumerate(zip(target.splits, index.splits, strict=True)):
            if other != dim and ours != theirs:
                raise self.refusal(
                    f"dimension {other} is {describe_split(ours)} in input, "
                    f"but {describe_split(theirs)} in index",
                    "redistribute index to the input's layout",
                )
        return (target,), None

    def check_whole_along(self, dim: int, name: str, layout: Layout) -> None:
        """Any entry of a line of the index can point anywhere in that line of the input."""
        if layout.ndim and layout.splits[dim]:
            raise self.refusal(
                f"{name} is {describe_split(layout.splits[dim])} along dim={dim}",
                "gather that dimension first",
            )

    def _check_shards_line_up(self, layout: Layout, dim: int, input_size: int, index_size: int) -> None:
        if input_size == index_size:
            return
        shards = zip(layout.shard_ranges(dim, input_size), layout.shard_ranges(dim, index_size), strict=True)
        for ours, theirs in shards:
            if ours[: len(theirs)] != theirs:
                raise self.refusal(
                    f"the shards of index don't line up with the input's on dimension {dim}, which is "
                    f"{describe_split(layout.splits[dim])}: a rank holds {theirs} of {index_size} in index, "
                    f"but {ours} of {input_size} in input",
                    "give index the input's size there",
                )
