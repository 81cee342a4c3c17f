"""Context-parallel attention, as an entry in transformers' registries."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from hyper_parallel.distributed.context_parallel.by_heads import attend_by_heads
from hyper_parallel.distributed.context_parallel.masks import GivenMask, LazyMask
from hyper_parallel.distributed.context_parallel.pieces import Pieces
from hyper_parallel.distributed.context_parallel.ring import attend_in_a_ring
from hyper_parallel.distributed.wrapping import changed

_NAME = "hyper_parallel_context"
_UNSUPPORTED = ("softcap", "s_aux", "position_bias")


def attending_across_ranks(config: Any) -> AbstractContextManager[None]:
    """Only for the time being, since a call with a cache takes the model's own attention."""
    return changed(config, "_attn_implementation", _NAME)


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: LazyMask | Tensor,
    *,
    pieces: Pieces,
    dropout: float = 0.0,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    for name in _UNSUPPORTED:
        if options.get(name) is not None:
            raise NotImplementedError(
                f"attention under cp has no {name}, which {type(module).__name__} needs"
            )
    mask = attention_mask if isinstance(attention_mask, LazyMask) else GivenMask(attention_mask)
    scaling = query.shape[-1] ** -0.5 if scaling is None else scaling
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
