"""Context-parallel attention, as an entry in transformers' registries."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from hyper_parallel.distributed.common.wrapping import changed
from hyper_parallel.distributed.context_parallel.cache import (
    CompressedShardLayer,
    ContextParallelCache,
    cache_in_use,
)
from hyper_parallel.distributed.context_parallel.cache_attention import attend_to_shards
from hyper_parallel.distributed.context_parallel.masks import GivenMask, LazyMask, Mask, PickedKeys
from hyper_parallel.distributed.context_parallel.pieces import Pieces
from hyper_parallel.distributed.context_parallel.ring import attend_in_a_ring
from hyper_parallel.distributed.context_parallel.ulysses import attend_by_heads

_NAME = "hyper_parallel_context"


@contextmanager
def attending_across_ranks(config: Any, cache: ContextParallelCache | None = None) -> Iterator[None]:
    """Only for the time being, since a call with a whole cache takes the model's own attention."""
    with changed(config, "_attn_implementation", _NAME), nullcontext() if cache is None else cache.in_use():
        yield


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: LazyMask | Tensor,
    *,
    pieces: Pieces | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if options.get("position_bias") is not None:
        raise NotImplementedError(
            f"attention under cp has no position_bias, which {type(module).__name__} needs"
        )
    mask = _mask_of(attention_mask, options.get("indices"), pieces)
    scaling = query.shape[-1] ** -0.5 if scaling is None else scaling
    extras: dict[str, Any] = {"softcap": options.get("softcap"), "sinks": options.get("s_aux")}
    if pieces is None:
        cache = cache_in_use()
        assert cache is not None
        layer = cache.layers[module.layer_idx]
        if isinstance(layer, CompressedShardLayer) and not isinstance(mask, PickedKeys):
            raise NotImplementedError(
                f"a context-parallel cache needs the indices of the keys that {type(module).__name__} picks"
            )
        output = attend_to_shards(query, key, value, mask, layer.seen, cache.group, scaling=scaling, **extras)
        return output.transpose(1, 2).contiguous(), None
    if torch.is_autocast_enabled(query.device.type):  # the rotary table has widened queries and keys
        query, key = query.to(value.dtype), key.to(value.dtype)
    # torch's fused attention has neither of the extras, and a rank has picked keys only for its own queries.
    needs_the_ring = query.shape[1] % pieces.group.size() or any(each is not None for each in extras.values())
    if pieces.ring or needs_the_ring or isinstance(mask, PickedKeys):
        output = attend_in_a_ring(query, key, value, mask, pieces, scaling, dropout, **extras)
    else:
        is_causal = options.get("is_causal", getattr(module, "is_causal", True))
        output = attend_by_heads(query, key, value, mask, pieces, scaling, dropout, is_causal)
    return output.transpose(1, 2).contiguous(), None


def _mask_of(given: LazyMask | Tensor, picked: Tensor | None, pieces: Pieces | None) -> Mask:
    if picked is not None:  # the block has made its mask of these, but only for the keys that this rank holds
        return PickedKeys(picked, pieces.own.start if pieces else 0)
    if isinstance(given, LazyMask):
        return given if pieces is None or pieces.documents is None else given.within(pieces.documents)
    # It may broadcast, and else must fit.
    return GivenMask(given.expand(-1, -1, pieces.length, pieces.length) if pieces else given)


AttentionInterface.register(_NAME, _attend)
AttentionMaskInterface.register(_NAME, LazyMask)
