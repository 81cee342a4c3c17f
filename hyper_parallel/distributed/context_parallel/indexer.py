"""The indexer of sparse attention under `cp`: a rank picks keys, among all, only for its own queries.

The indexer's code has no way in for other ranks' keys but its cache. So it runs twice: on the whole sequence
until it has pooled the keys, and then on the own queries. Its result is whole numbers, so nothing is kept.
"""

from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hyper_parallel.core.collectives import share_shards
from hyper_parallel.distributed.common.wrapping import as_keywords
from hyper_parallel.distributed.context_parallel.pieces import Pieces


class _KeysArePooled(Exception):
    """Stops the indexer before its scores, which grow with the square of the length."""


class _PooledKeys:
    """Stands for an empty cache. `cache` is a real one that needs the keys too."""

    def __init__(self, cache: Any) -> None:
        self._cache = cache
        self._keys: Tensor | None = None

    def get_compression_tail(self, *args: Any, **kwargs: Any) -> None:
        return None

    def update_compressed_states(self, keys: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if self._keys is not None:
            return self._keys
        if self._cache is not None:
            self._cache.update_compressed_states(keys, *args, **kwargs)
        self._keys = keys
        raise _KeysArePooled


@torch.no_grad()
def pick_keys(
    indexer: nn.Module, pieces: Pieces, tables: tuple[Tensor, ...], cache: Any, /, *args: Any, **kwargs: Any
) -> Tensor:
    """`(rows, own tokens, budget)`: positions in the whole sequence, or -1. `tables` are the whole rotary."""
    call: dict[str, Any] = as_keywords(indexer.forward, args, kwargs) | {"cache": _PooledKeys(cache)}
    hidden = share_shards(call["hidden_states"], 1, pieces.group)[:, : pieces.length]
    with suppress(_KeysArePooled):
        indexer(**call | {"hidden_states": hidden, "position_embeddings": tables})
    if not (own := pieces.own):
        return hidden.new_full((len(hidden), pieces.size, 1), -1, dtype=torch.int32)
    # The indexer's mask counts the real tokens up to each place, and ends with its last query.
    counts = call["attention_mask"]
    counts = counts[..., : counts.shape[-1] - pieces.length + own.stop].contiguous()
    queries = slice(_first_query(counts, own), own.stop)
    call |= {"hidden_states": hidden[:, queries], "attention_mask": counts}
    picked = indexer(**call | {"position_embeddings": tuple(table[:, queries] for table in tables)})
    return F.pad(picked[:, -len(own) :], (0, 0, 0, pieces.size - len(own)), value=-1)


def _first_query(counts: Tensor, own: range) -> int:
    """In a packed row the counts jump where a document begins, and the indexer must see that jump."""
    if counts.ndim > 1:
        return own.start
    starts = (counts[-own.stop - 1 :].diff()[: own.start + 1] > 1).nonzero()
    return int(starts[-1]) if len(starts) else own.start
