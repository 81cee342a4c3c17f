"""Writing by index. Any entry may point anywhere along `dim`, so every argument has that whole."""

from typing import Any

from torch import Tensor

from hyper_parallel.core.layout import Layout
from hyper_parallel.core.shard.arguments import Args, Kwargs
from hyper_parallel.core.shard.operands import Operand, operands_in
from hyper_parallel.core.shard.ops.function_rules import FunctionRule, rules
from hyper_parallel.core.shard.ops.labels import WHOLE, Label, Labelled, follow
from hyper_parallel.core.shard.ops.parallel_inplace_scatter_value import InplaceScatterValueDistributedOp
from hyper_parallel.core.shard.ops.parallel_ops import DistributedOp
from hyper_parallel.core.shard.ops.pending import Passage, linear, selects


def _lines(operand: Operand, dim: int) -> list[Label]:
    return [WHOLE if each == dim else f"dimension {each}" for each in range(operand.ndim)]


def _scattered(input: Operand, dim: int, others: Any, passages: list[Passage]) -> Layout:
    dim = input.dim(dim)
    return follow(
        [(each, _lines(each, dim)) for each in operands_in([input, others])], _lines(input, dim), passages
    )


def _scatter(
    input: Operand, dim: int, index: Operand, src: Any = None, *, value: Any = None, reduce: str | None = None
) -> Layout:
    written = value if src is None else src
    return _scattered(input, dim, [index, written], [] if reduce else selects(input, written))


def _scatter_add(input: Operand, dim: int, index: Operand, src: Operand) -> Layout:
    return _scattered(input, dim, [index, src], linear(input, src))


def _by_whole_index(input: Operand, dim: int, index: Operand, source: Any, passages: list[Passage]) -> Layout:
    dim = input.dim(dim)
    inputs = [(each, _lines(each, dim)) for each in operands_in([input, source])]
    return follow([*inputs, (index, [WHOLE] * index.ndim)], _lines(input, dim), passages)


def _index_add(input: Operand, dim: int, index: Operand, source: Operand, *, alpha: float = 1) -> Layout:
    return _by_whole_index(input, dim, index, source, linear(input, source))


def _index_copy(input: Operand, dim: int, index: Operand, source: Operand) -> Layout:
    return _by_whole_index(input, dim, index, source, selects(input, source))


def _index_fill(input: Operand, dim: int, index: Operand, value: Any) -> Layout:
    return _by_whole_index(input, dim, index, value, selects(input, value))


def _masked_scatter(input: Operand, mask: Operand, source: Operand) -> Layout:
    """`source` is used up in flat order. Only where the mask picks whole rows may their width be split."""
    picks_rows = mask.shape[-1:] in ((), (1,)) and input.ndim and source.shape[-1:] == input.shape[-1:]
    last = ["width"] if picks_rows else []
    labels, source_labels = ([WHOLE] * (each.ndim - len(last)) + last for each in (input, source))
    inputs: list[Labelled] = [(input, labels), (mask, [WHOLE] * mask.ndim), (source, source_labels)]
    return follow(inputs, [WHOLE] * (mask.ndim - input.ndim) + labels, selects(input, source))


class _InplaceScatter(InplaceScatterValueDistributedOp):
    of_tensor = FunctionRule("scatter_", _scatter)

    def variant_for(self, args: Args, kwargs: Kwargs) -> DistributedOp:
        source = args[3] if len(args) > 3 else kwargs.get("src")
        return self.of_tensor if isinstance(source, Tensor) else self


RULES = [
    _InplaceScatter("scatter_"),
    *rules(_scatter, "scatter"),
    *rules(_scatter_add, "scatter_add scatter_add_"),
    *rules(_index_add, "index_add index_add_"),
    *rules(_index_copy, "index_copy index_copy_"),
    *rules(_index_fill, "index_fill index_fill_"),
    *rules(_masked_scatter, "masked_scatter masked_scatter_"),
]
