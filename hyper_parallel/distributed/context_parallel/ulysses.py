"""Ranks trade their tokens of all heads for all tokens of their heads, attend, and trade back."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from hyper_parallel.core.collectives import exchange
from hyper_parallel.core.cuts import padded
from hyper_parallel.distributed.context_parallel.masks import GivenMask, LazyMask
from hyper_parallel.distributed.context_parallel.pieces import Pieces


def attend_by_heads(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: LazyMask | GivenMask,
    pieces: Pieces,
    scaling: float,
    dropout: float,
    is_causal: bool,
) -> Tensor:
    """Tensors are (batch, heads, own tokens, head size), and the ranks divide the query heads."""
    ranks = pieces.group.size()
    one_each = [1] * ranks
    # Ranks whose queries share a key/value head each get a copy.
    if (copies := ranks // math.gcd(ranks, key.shape[1])) > 1:
        key, value = key.repeat_interleave(copies, 1), value.repeat_interleave(copies, 1)
    # Latent attention has values of another size than its keys. Fused kernels take one size.
    value_size, size = value.shape[-1], max(key.shape[-1], value.shape[-1])
    by_rank = [
        padded(each, size, -1).unflatten(1, (ranks, -1)).transpose(0, 1) for each in (query, key, value)
    ]
    arrived_RBHTD = exchange(torch.cat(by_rank, 2), one_each, one_each, pieces.group)
    whole_BHSD = arrived_RBHTD.permute(1, 2, 0, 3, 4).flatten(2, 3)[:, :, : pieces.length]
    query, key, value = whole_BHSD.split([each.shape[2] for each in by_rank], 1)
    additive = mask.whole(query.dtype)
    if additive is not None and query.is_cuda:  # whose fast kernels take a mask or grouped heads, not both
        key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
    output_BHSD = F.scaled_dot_product_attention(
        query, key, value, additive, dropout, is_causal and additive is None, scale=scaling, enable_gqa=True
    )[..., :value_size]
    output_RBHTD = padded(output_BHSD, ranks * pieces.size, 2).unflatten(2, (ranks, -1)).movedim(2, 0)
    return exchange(output_RBHTD, one_each, one_each, pieces.group).transpose(0, 1).flatten(1, 2)
