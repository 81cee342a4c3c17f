"""Reading by index. Along a split dimension, each rank gives what it holds and zeros: a pending sum."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hyper_parallel.core.layout import Layout
from hyper_parallel.core.shard.errors import LayoutError
from hyper_parallel.core.shard.operands import Operand
from hyper_parallel.core.shard.ops.function_rules import Verdict, rules
from hyper_parallel.core.shard.ops.labels import WHOLE, Label, aligned, follow
from hyper_parallel.core.shard.ops.pending import selects


class _OwnPositions:
    """Turns positions along `dim` of the whole table into positions in this rank's shard."""

    def __init__(self, table: Operand, dim: int) -> None:
        self.dim, self.size, self.own = dim, table.shape[dim], table.own_range(dim)

    def localize(self, table: Tensor, index: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The table, the index, and where that points to other ranks. A bad position stays out of range."""
        if not self.own:  # a line to look up, which keeps the empty shard in the graph
            table = table.sum(self.dim, keepdim=True).to(table.dtype)
        own = (index >= self.own.start) & (index < self.own.stop)
        exists = (index >= 0) & (index < self.size)
        return table, torch.where(own, index - self.own.start, torch.where(exists, 0, self.size)), ~own


def _looked_up(table: Operand) -> Label:
    # Parts that are bool can't be summed.
    return WHOLE if table.dtype == torch.bool else "looked up"


def _embedding(
    input: Operand,
    weight: Operand,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Verdict:
    if max_norm is not None or scale_grad_by_freq or sparse:
        raise LayoutError("max_norm, scale_grad_by_freq or sparse is set", "turn it off")
    ids = aligned(input.ndim)
    layout = follow([(input, ids), (weight, [_looked_up(weight), "width"])], [*ids, "width"], selects(weight))
    if not weight.axes_on(0):
        return Verdict(layout)
    positions = _OwnPositions(weight, 0)
    padding = None if padding_idx is None else padding_idx % weight.shape[0]
    own_padding = positions.own.index(padding) if padding is not None and padding in positions.own else None

    def own_rows(func: Callable[..., Tensor], input: Tensor, weight: Tensor, *_: Any, **__: Any) -> Tensor:
        weight, input, foreign = positions.localize(weight, input)
        return func(input, weight, own_padding).masked_fill(foreign.unsqueeze(-1), 0)

    return Verdict(layout, own_rows)


def _index_select(input: Operand, dim: int, index: Operand) -> Verdict:
    along = input.dim(dim)
    labels, output = aligned(input.ndim), aligned(input.ndim)
    if input.ndim:
        labels[along], output[along] = _looked_up(input), "index"
    index_labels = ["index" if input.ndim else WHOLE] * index.ndim
    layout = follow([(input, labels), (index, index_labels)], output, selects(input))
    if not input.axes_on(along):
        return Verdict(layout)
    positions, spread = _OwnPositions(input, along), [-1] + [1] * (input.ndim - along - 1)

    def own_lines(func: Callable[..., Tensor], input: Tensor, dim: int, index: Tensor) -> Tensor:
        input, index, foreign = positions.localize(input, index)
        return func(input, dim, index).masked_fill(foreign.reshape(spread), 0)

    return Verdict(layout, own_lines)


def _gather(input: Operand, dim: int, index: Operand) -> Verdict:
    along = input.dim(dim)
    output = [f"dimension {each}" for each in range(index.ndim)]
    labels = [_looked_up(input) if each == along else f"dimension {each}" for each in range(input.ndim)]
    layout = follow([(input, labels), (index, output)], output, selects(input))
    if not input.axes_on(along):
        return Verdict(layout)
    positions = _OwnPositions(input, along)

    def own_elements(func: Callable[..., Tensor], input: Tensor, dim: int, index: Tensor) -> Tensor:
        input, index, foreign = positions.localize(input, index)
        return func(input, dim, index).masked_fill(foreign, 0)

    return Verdict(layout, own_elements)


def _one_hot(input: Operand, num_classes: int = -1) -> Layout:
    if num_classes < 0:
        raise LayoutError("each rank would count the classes in its own part of input", "pass num_classes")
    return follow([(input, aligned(input.ndim))], [*aligned(input.ndim), WHOLE])


RULES = [
    *rules(_embedding, "embedding", [torch.nn.functional]),
    *rules(_index_select, "index_select"),
    *rules(_gather, "gather"),
    *rules(_one_hot, "one_hot"),
]
