"""A KV cache of which each rank holds only its share: position p lies on rank p modulo the ranks.

So the shares stay even as decoding goes on, and within a sliding window too. Every rank holds the states of
linear attention, which don't grow, and the pooled keys of an indexer.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from transformers.cache_utils import (
    Cache,
    DynamicCache,
    DynamicCompressedLayer,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    LinearAttentionLayer,
)

from hyper_parallel.core.collectives import exchange
from hyper_parallel.distributed.context_parallel.pieces import Pieces

_in_use: ContextVar["ContextParallelCache | None"] = ContextVar("context_parallel_cache", default=None)


@dataclass(frozen=True)
class SequenceShardInfo:
    """Of a sequence of `length` tokens, a rank holds its share of those from `start` on."""

    rank: int
    world_size: int
    length: int = 0
    start: int = 0

    @property
    def positions(self) -> range:
        return self.among(range(self.start, self.length))

    def among(self, positions: range) -> range:
        return positions[(self.rank - positions.start) % self.world_size :: self.world_size]


class ShardLayer(DynamicLayer):
    """`seen` describes the keys that the last `update` returned."""

    is_croppable = False

    def __init__(self, shard_info: SequenceShardInfo, window: int | None) -> None:
        super().__init__()
        self.shard_info = self.seen = shard_info
        self.window, self.is_sliding = window, window is not None

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        info = self.shard_info
        own = info.among(range(info.length, info.length + key_states.shape[-2]))
        index = (..., slice(own.start - info.length, None, own.step), slice(None))
        keys, values = self.append(key_states[index], value_states[index], key_states.shape[-2])
        # A model's own code may not run on no keys at all. Attention knows that these don't count.
        return (keys, values) if keys.shape[-2] else (key_states, value_states)

    def append(self, own_keys: Tensor, own_values: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
        """Takes this rank's share of `tokens` new ones."""
        keys, values = super().update(own_keys, own_values)
        self.shard_info = self.seen = replace(self.shard_info, length=self.shard_info.length + tokens)
        if self.window is not None and (start := self.seen.length - self.window + 1) > self.seen.start:
            self.shard_info = replace(self.seen, start=start)
            dropped = len(self.seen.positions) - len(self.shard_info.positions)
            self.keys, self.values = keys[..., dropped:, :].clone(), values[..., dropped:, :].clone()
        return keys, values

    def get_seq_length(self) -> int:
        return self.shard_info.length

    def reset(self) -> None:
        super().reset()
        self.shard_info = replace(self.shard_info, length=0, start=0)

    def crop(self, tokens_to_remove: int) -> None:
        raise NotImplementedError("a context-parallel cache can't be cropped")


class CompressedShardLayer(ShardLayer, DynamicCompressedLayer):
    """For sparse attention. Its indexer's keys are whole."""


# What stands for each kind of transformers' layers.
SHARDED_KINDS: dict[type, type] = {
    DynamicLayer: ShardLayer,
    DynamicSlidingWindowLayer: ShardLayer,
    DynamicCompressedLayer: CompressedShardLayer,
    LinearAttentionLayer: LinearAttentionLayer,
}


class ContextParallelCache(Cache):
    """For the model of `config`, over the ranks of `group`. With None it holds everything."""

    layers: list[Any]

    def __init__(self, config: Any, group: ProcessGroup | None) -> None:
        self.group = group
        empty = SequenceShardInfo(group.rank(), group.size()) if group else SequenceShardInfo(0, 1)
        usual = DynamicCache(config=config).layers
        for kind in {type(layer) for layer in usual} - SHARDED_KINDS.keys():
            raise NotImplementedError(
                f"context_parallel_cache shares out keys and values, but the model needs a {kind.__name__}"
            )
        if not any(isinstance(layer, DynamicLayer) for layer in usual) and usual:
            raise NotImplementedError(
                "context_parallel_cache shares out keys and values, but the model has none"
            )
        super().__init__(layers=[_sharded(layer, empty) for layer in usual])

    @property
    def shard_info(self) -> SequenceShardInfo:
        """Of the layers that keep the most. Each layer with keys has its own too."""
        infos = [layer.shard_info for layer in self.layers if isinstance(layer, ShardLayer)]
        return min(infos, key=lambda info: info.start)

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> Any:
        if _in_use.get() is not self:  # the model's own attention would take this rank's keys for all
            raise ValueError(
                "a ContextParallelCache needs hyper_parallel.generate, or a model on a mesh with cp"
            )
        if key_states.requires_grad:
            raise NotImplementedError("a ContextParallelCache has no backward pass; use torch.no_grad()")
        return super().update(key_states, value_states, layer_idx)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        token = _in_use.set(self)
        try:
            yield
        finally:
            _in_use.reset(token)


def _sharded(layer: Any, empty: SequenceShardInfo) -> Any:
    kind = SHARDED_KINDS[type(layer)]
    return kind(empty, getattr(layer, "sliding_window", None)) if issubclass(kind, ShardLayer) else layer


def cache_in_use() -> ContextParallelCache | None:
    return _in_use.get()


@dataclass(frozen=True)
class PieceRecorder:
    """Stands for an empty cache while each rank runs its own piece of a prompt. Deals the keys out anew."""

    cache: ContextParallelCache
    pieces: Pieces

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        layer, pieces = self.cache.layers[layer_idx], self.pieces
        info, ranks = layer.shard_info, range(pieces.group.size())
        leaving = [replace(info, rank=rank).among(pieces.own) for rank in ranks]
        arriving = [len(info.among(pieces.of(rank))) for rank in ranks]
        by_token, first = torch.cat([keys, values], -1).movedim(-2, 0)[: len(pieces.own)], pieces.own.start
        rows = torch.cat([by_token[each.start - first :: each.step] for each in leaving])
        own = exchange(rows, list(map(len, leaving)), arriving, pieces.group).movedim(0, -2)
        layer.append(*own.tensor_split([keys.shape[-1]], -1), pieces.length)
        return keys, values
