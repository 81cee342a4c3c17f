"""Packed documents as flash attention takes them: it reads the call's arguments, where others read a mask."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from hyper_parallel.distributed.common.input_checks import tokens_of

_READ_ONLY_THE_MASK = ("eager", "sdpa", "flex_attention")


def documents_of(call: Mapping[str, Any], implementation: str) -> Tensor | None:
    """`(rows, length)`: the number of each token's document. None where the mask says everything."""
    mask, tokens = call.get("attention_mask"), tokens_of(call)
    is_padded = mask is not None and not (isinstance(mask, Tensor) and mask.ndim == 2 and mask.all())
    if implementation in _READ_ONLY_THE_MASK or is_padded or tokens is None:
        return None
    rows, length = tokens.shape[:2]
    if (edges := call.get("cu_seq_lens_q")) is not None:
        _require_fitting_edges(edges, call.get("cu_seq_lens_k"), rows * length)
        places = torch.arange(rows * length, device=tokens.device).view(rows, length)
        return torch.bucketize(places, edges.to(places), right=True)
    positions = call.get("position_ids")
    if positions is not None and positions.ndim == 3:  # of four kinds the first counts the text's tokens
        positions = positions[0] if len(positions) == 4 else None
    if positions is None or "flash" not in implementation:
        return None
    documents = (positions == positions.min()).expand(rows, length).cumsum(1)
    return documents if (documents != documents[:, :1]).any() else None


def _require_fitting_edges(edges: Tensor, of_keys: Tensor | None, tokens: int) -> None:
    if edges.ndim != 1 or edges[:1].tolist() != [0] or edges[-1] != tokens or (edges.diff() < 0).any():
        raise ValueError(f"cu_seq_lens_q={edges.tolist()} does not rise from 0 to the call's {tokens} tokens")
    if of_keys is not None and not edges.equal(of_keys):
        raise ValueError(f"cu_seq_lens_k={of_keys.tolist()} differs from cu_seq_lens_q={edges.tolist()}")
