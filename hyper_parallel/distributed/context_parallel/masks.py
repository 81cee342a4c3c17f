"""The whole sequence's mask, of which a rank builds only the blocks that it needs."""

from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import (
    and_masks,
    build_selection_mask,
    packed_sequence_mask_function,
    sdpa_mask,
)


class LazyMask:
    """Takes the arguments of a transformers mask function: causality, windows, padding and packing."""

    def __init__(self, **description: Any) -> None:
        self._description = description
        self._wholes: dict[torch.dtype, Tensor | None] = {}
        self._latest: dict[tuple[range, range, torch.dtype], Tensor] = {}
        self._packed: LazyMask | None = None

    def within(self, documents: Tensor) -> "LazyMask":
        """Hides the other documents' tokens too. All layers of a call pass the same `documents`."""
        if self._packed is None:
            rule = and_masks(self._description["mask_function"], packed_sequence_mask_function(documents))
            never_skipped = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
            self._packed = LazyMask(**self._description | never_skipped | {"mask_function": rule})
        return self._packed

    def whole(self, dtype: torch.dtype) -> Tensor | None:
        """Additive, and one tensor for all layers. None where attention needs no mask."""
        if dtype not in self._wholes:
            seen = sdpa_mask(**self._description)
            self._wholes[dtype] = None if seen is None else _additive(seen, dtype)
        return self._wholes[dtype]

    def block(self, queries: range, keys: range, dtype: torch.dtype) -> Tensor:
        extent: dict[str, Any] = {
            "q_offset": queries.start,
            "q_length": len(queries),
            "kv_offset": keys.start,
            "kv_length": len(keys),
            "allow_is_causal_skip": False,
            "allow_is_bidirectional_skip": False,
        }
        return _additive(sdpa_mask(**self._description | extent), dtype)

    def of_new(self, queries: range, keys: range, dtype: torch.dtype) -> Tensor:
        """`queries` count from the call's first token. In decoding, all layers ask for the same."""
        if (queries, keys, dtype) not in self._latest:
            first = int(self._description.get("q_offset", 0))
            block = self.block(range(first + queries.start, first + queries.stop), keys, dtype)
            self._latest = {(queries, keys, dtype): block}
        return self._latest[queries, keys, dtype]


class GivenMask:
    """A mask of four dimensions that the caller made."""

    def __init__(self, mask: Tensor) -> None:
        if mask.shape[1] != 1:
            raise ValueError(f"attention_mask has shape {tuple(mask.shape)}; under cp all heads share one")
        self._mask = mask

    def whole(self, dtype: torch.dtype) -> Tensor:
        return _additive(self._mask, dtype)

    def block(self, queries: range, keys: range, dtype: torch.dtype) -> Tensor:
        return _additive(self._mask[..., queries.start : queries.stop, keys.start : keys.stop], dtype)

    of_new = block


class PickedKeys:
    """For sparse attention: the positions that each query sees. `picked` begins with the query `first`."""

    def __init__(self, picked: Tensor, first: int) -> None:
        self._picked, self._first = picked, first

    def block(self, queries: range, keys: range, dtype: torch.dtype) -> Tensor:
        picked = self._picked.narrow(1, queries.start - self._first, len(queries))
        return _additive(build_selection_mask(picked - keys.start, len(keys)).unsqueeze(1), dtype)

    of_new = block


Mask = LazyMask | GivenMask | PickedKeys


def _additive(mask: Any, dtype: torch.dtype) -> Tensor:
    if mask.dtype != torch.bool:
        return mask.to(dtype)
    return torch.full(mask.shape, -torch.inf, dtype=dtype, device=mask.device).masked_fill_(mask, 0)
