"""A block whose heads each run along the sequence, as in linear attention, with its tokens cut over `cp`.

A rank projects its own tokens, and trades them for all tokens of its own heads. The block's own code then
runs the convolution and the recurrence on those, and the ranks trade back before the output projection.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hyper_parallel.core.collectives import exchange, join_shards
from hyper_parallel.core.cuts import padded
from hyper_parallel.distributed.common.plan import HeadNames
from hyper_parallel.distributed.common.wrapping import Forward
from hyper_parallel.distributed.context_parallel.pieces import Pieces
from hyper_parallel.distributed.tensor_parallel.blocks import parameters_at, rows_by_rank
from hyper_parallel.distributed.tensor_parallel.heads import deal_heads
from hyper_parallel.distributed.weights.parameters import shadowed

Rows = Sequence[range]


class LinearAttention:
    """`projections` read the block's input. `by_head` names its other parts with rows for each head."""

    def __init__(self, block: nn.Module, names: HeadNames) -> None:
        self.block, self.names = block, names
        self.kinds = (
            {names.counts[1]: "key", names.counts[0]: "query"}
            | dict.fromkeys(names.by_query, "query")
            | dict.fromkeys(names.by_key, "key")
        )
        self.sizes = [name for name in self.kinds if isinstance(getattr(block, name, None), int)]
        named = [name for name in (*self.kinds, *names.fused) if name not in self.sizes]
        parts = [name for name in named if parameters_at(block, name)]
        # An adapter's layer is no nn.Linear.
        self.projections = [name for name in parts if hasattr(getattr(block, name, None), "in_features")]
        self.by_head = [name for name in parts if name not in self.projections]

    def other_matrices(self) -> list[str]:
        """Those might read the input too, of which the block's own code sees only a stand-in."""
        known = {*self.projections, self.names.output}
        weights = self.block.named_parameters()
        return [name for name, weight in weights if weight.ndim == 2 and name.split(".")[0] not in known]

    def run(self, forward: Forward, call: dict[str, Any], pieces: Pieces) -> Any:
        trade, block = _Trade(self, call["hidden_states"], pieces), self.block
        shown: dict[str, Any] = {name: trade.own_size(name) for name in self.sizes}
        shown |= {name: partial(trade.to_heads, name, getattr(block, name)) for name in self.projections}
        shown[self.names.output] = partial(trade.to_tokens, getattr(block, self.names.output))
        with ExitStack() as stack:
            for name in self.by_head:
                for owner, leaf in parameters_at(block, name):
                    stack.enter_context(shadowed(owner, {leaf: trade.own_rows(name, getattr(owner, leaf))}))
            stack.enter_context(shadowed(block, shown))
            output = forward(**call | {"hidden_states": trade.stand_in})
        if call.get("cache") is not None:
            self._join_states(trade, call["cache"])
        return output

    def _join_states(self, trade: "_Trade", cache: Any) -> None:
        """After the prompt every rank decodes with all heads. Their states don't grow with the sequence."""
        block: Any = self.block
        convolutions = [name for name in self.by_head if isinstance(getattr(block, name, None), nn.Conv1d)]
        if len(convolutions) != 1:
            raise NotImplementedError(
                f"a context-parallel cache can't join the states of {len(convolutions)} convolutions "
                f"in a {type(block).__name__}"
            )
        layer, name = cache.layers[block.layer_idx], convolutions[0]
        layer.conv_states[0] = trade.joined(name, layer.conv_states[0], len(getattr(block, name).weight))
        count = self.names.counts[0]
        layer.recurrent_states[0] = trade.joined(count, layer.recurrent_states[0], getattr(block, count))


class _Trade:
    """One call. It deals the heads that tp has left to this rank."""

    def __init__(self, attention: LinearAttention, own: Tensor, pieces: Pieces) -> None:
        self._attention, self._own, self._pieces = attention, own, pieces
        self._rank, self._ranks = pieces.group.rank(), pieces.group.size()
        self._sizes = {name: getattr(attention.block, name) for name in attention.sizes}
        query_heads, key_heads = (self._sizes[name] for name in attention.names.counts)
        self._heads = {"query": query_heads, "key": key_heads}
        self._shares = deal_heads(query_heads, key_heads, self._ranks)
        # The block reads the whole length from this, and multiplies it by its padding mask.
        self.stand_in = own.new_ones(len(own), pieces.length, 1)
        self._masked = {self.stand_in: own}

    def own_size(self, name: str) -> int:
        return _count(self._rows(name, self._sizes[name])[self._rank])

    def own_rows(self, name: str, weight: Tensor) -> Tensor:
        return _taken(weight, self._rows(name, len(weight))[self._rank])

    def to_heads(self, name: str, projection: nn.Module, factors: Tensor) -> Tensor:
        pieces = self._pieces
        if factors not in self._masked:
            self._masked[factors] = self._own * pieces.own_part(factors, 1)
        own_FBT = projection(self._masked[factors]).movedim(-1, 0)
        rows = self._rows(name, len(own_FBT))
        leaving, widths = _taken(own_FBT, [run for each in rows for run in each]), list(map(_count, rows))
        arrived = exchange(leaving, widths, [widths[self._rank]] * self._ranks, pieces.group)
        whole_BSF = arrived.unflatten(0, (self._ranks, -1)).permute(2, 0, 3, 1).flatten(1, 2)
        return whole_BSF[:, : pieces.length].contiguous()

    def to_tokens(self, projection: nn.Module, whole_BSF: Tensor) -> Tensor:
        pieces, ranks = self._pieces, self._ranks
        head_size = whole_BSF.shape[-1] // len(self._shares[self._rank].queries)
        widths = [0 if share.idle else len(share.queries) * head_size for share in self._shares]
        whole_BSF = padded(whole_BSF[..., : widths[self._rank]], ranks * pieces.size, 1)
        leaving = whole_BSF.unflatten(1, (ranks, pieces.size)).permute(1, 3, 0, 2).flatten(0, 1)
        own_FBT = exchange(leaving, [widths[self._rank]] * ranks, widths, pieces.group)
        return projection(own_FBT.movedim(0, -1).contiguous())

    def joined(self, name: str, own: Tensor, length: int) -> Tensor:
        """A state of all heads. Its second dimension is laid out as the `length` rows of `name`."""
        rows = self._rows(name, length)
        whole = own.new_empty(len(own), length, *own.shape[2:])
        places = [place for each in rows for run in each for place in run]
        whole[:, places] = join_shards(own, 1, list(map(_count, rows)), self._pieces.group)
        return whole

    def _rows(self, name: str, length: int) -> list[tuple[range, ...]]:
        kinds, widths = self._attention.kinds, self._attention.names.fused.get(name)
        runs = [(kinds[width], self._sizes[width]) for width in widths] if widths else [(kinds[name], length)]
        return rows_by_rank(runs, self._heads, self._shares)


def _count(rows: Rows) -> int:
    return sum(map(len, rows))


def _taken(tensor: Tensor, rows: Rows) -> Tensor:
    """One gather, since the backward pass of each slice would be as large as the tensor."""
    places = torch.cat([torch.arange(run.start, run.stop, device=tensor.device) for run in rows])
    return tensor.index_select(0, places)
