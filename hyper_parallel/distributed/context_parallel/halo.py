"""A part of a layer that looks only a few tokens back, such as an n-gram embedding with its convolution.

Each rank runs it on its own tokens and a halo of those before them, and drops the halo's results.
"""

from typing import Any

import torch
from torch import Tensor, nn

from hyper_parallel.core.cuts import padded
from hyper_parallel.distributed.common.wrapping import Forward
from hyper_parallel.distributed.context_parallel.cut import Cut


def reach_of(part: nn.Module) -> int | None:
    """How many tokens it looks back. None unless it is an n-gram embedding, maybe with convolutions."""
    contexts = [each.context_len for each in part.modules() if hasattr(each, "ngram_size")]
    convolutions = [each for each in part.modules() if isinstance(each, nn.Conv1d)]
    spans = [(each.kernel_size[0] - 1) * each.dilation[0] for each in convolutions]
    return sum([*contexts, *spans]) if contexts else None  # type: ignore[list-item]


def run_with_a_halo(forward: Forward, call: dict[str, Any], cut: Cut, reach: int) -> Tensor:
    own = call["hidden_states"]
    size = own.shape[1]
    start, total = cut.index * size, cut.count * size
    if call.get("cache") is not None:  # every rank keeps the state after the last token
        whole = forward(**call | {"hidden_states": cut.of_all_ranks(own)[:, : cut.length]})
        return padded(whole, total, 1)[:, start : start + size]
    # Where the pieces are shorter than the reach, the halo spans several.
    halo = cut.of_all_ranks(own[:, -reach:])[:, : cut.index * min(reach, size)][:, -reach:]
    by_token = {
        name: padded(value, total, 1)[:, start - halo.shape[1] : start + size]
        for name, value in call.items()
        if isinstance(value, Tensor) and value.shape == (len(own), cut.length)
    }
    return forward(**call | by_token | {"hidden_states": torch.cat([halo, own], 1)})[:, -size:]
