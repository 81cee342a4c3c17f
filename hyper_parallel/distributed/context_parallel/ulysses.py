"""Ranks trade their tokens of all heads for all tokens of their heads, attend, and trade back."""

import math
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from hyper_parallel.core.collectives import exchange
from hyper_parallel.core.cuts import padded
from hyper_parallel.distributed.context_parallel.masks import Mask, in_tiles
from hyper_parallel.distributed.context_parallel.pieces import Pieces

# A mask exists for this many queries at a time.
_TILE = 512


@torch.compiler.disable
def attend_by_heads(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Mask,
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
    attend = partial(F.scaled_dot_product_attention, dropout_p=dropout, scale=scaling, enable_gqa=True)
    if mask.is_needless:
        output_BHSD = attend(query, key, value, is_causal=is_causal)[..., :value_size]
    else:
        output_BHSD = _attend_under_a_mask(attend, query, key, value, mask)[..., :value_size]
    output_RBHTD = padded(output_BHSD, ranks * pieces.size, 2).unflatten(2, (ranks, -1)).movedim(2, 0)
    return exchange(output_RBHTD, one_each, one_each, pieces.group).transpose(0, 1).flatten(1, 2)


def _attend_under_a_mask(
    attend: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, mask: Mask
) -> Tensor:
    """Each tile of queries gets only the span of keys that it sees."""
    if query.is_cuda:  # whose fast kernels take a mask or grouped heads, not both
        key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
    tiles = in_tiles(range(query.shape[2]), _TILE)
    if len(tiles) == 1:
        return attend(query, key, value, mask.of_new(tiles[0], tiles[0], query.dtype))

    def attend_in(queries: range, keys: range, asking: Tensor, *visible: Tensor) -> Tensor:
        return attend(asking, *visible, mask.block(queries, keys, asking.dtype))

    seen, outputs = mask.tiles(tiles, tiles), []
    for queries, asking in zip(tiles, query.split(_TILE, 2), strict=True):
        spans = [keys for keys in tiles if (queries, keys) in seen] or [queries]
        keys = range(spans[0].start, spans[-1].stop)
        visible = [each.narrow(2, keys.start, len(keys)) for each in (key, value)]
        # The backward pass attends again, since the kept masks would add up to the sequence squared.
        outputs.append(checkpoint(attend_in, queries, keys, asking, *visible, use_reentrant=False))
    return torch.cat(outputs, 2)
