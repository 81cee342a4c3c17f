"""Context-parallel attention, as an entry in transformers' registries."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from hyper_parallel.distributed.common.wrapping import changed
from hyper_parallel.distributed.context_parallel.cache import ContextParallelCache, cache_in_use
from hyper_parallel.distributed.context_parallel.cache_attention import attend_to_shards
from hyper_parallel.distributed.context_parallel.masks import GivenMask, LazyMask
from hyper_parallel.distributed.context_parallel.pieces import Pieces
from hyper_parallel.distributed.context_parallel.ring import attend_in_a_ring
from hyper_parallel.distributed.context_parallel.ulysses import attend_by_heads

_NAME = "hyper_parallel_context"
_UNSUPPORTED = ("softcap", "s_aux", "position_bias")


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
    for name in _UNSUPPORTED if pieces else _UNSUPPORTED[2:]:
        if options.get(name) is not None:
            raise NotImplementedError(
                f"attention under cp has no {name}, which {type(module).__name__} needs"
            )
    if pieces and isinstance(attention_mask, Tensor):  # it may broadcast, and else must fit
        attention_mask = attention_mask.expand(-1, -1, pieces.length, pieces.length)
    if pieces and pieces.documents is not None and isinstance(attention_mask, LazyMask):
        attention_mask = attention_mask.within(pieces.documents)
    mask = attention_mask if isinstance(attention_mask, LazyMask) else GivenMask(attention_mask)
    scaling = query.shape[-1] ** -0.5 if scaling is None else scaling
    if pieces is None:
        cache = cache_in_use()
        assert cache is not None
        extras: dict[str, Any] = {
            "scaling": scaling,
            "softcap": options.get("softcap"),
            "sinks": options.get("s_aux"),
        }
        output = attend_to_shards(
            query, key, value, mask, cache.layers[module.layer_idx].seen, cache.group, **extras
        )
        return output.transpose(1, 2).contiguous(), None
    if torch.is_autocast_enabled(query.device.type):  # the rotary table has widened queries and keys
        query, key = query.to(value.dtype), key.to(value.dtype)
    if pieces.ring or query.shape[1] % pieces.group.size() or key.shape != value.shape:
        output = attend_in_a_ring(query, key, value, mask, pieces, scaling, dropout)
    else:
        is_causal = options.get("is_causal", getattr(module, "is_causal", True))
        output = attend_by_heads(query, key, value, mask, pieces, scaling, dropout, is_causal)
    return output.transpose(1, 2).contiguous(), None


AttentionInterface.register(_NAME, _attend)
AttentionMaskInterface.register(_NAME, LazyMask)
