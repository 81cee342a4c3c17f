"""The whole sequence's mask, of which a rank builds only the blocks that it needs."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from itertools import product
from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import (
    and_masks,
    build_selection_mask,
    packed_sequence_mask_function,
    sdpa_mask,
)

# By queries and keys, the tiles in which some query sees some key. True where the mask hides nothing.
Tiles = dict[tuple[range, range], bool]


def in_tiles(positions: range, size: int) -> list[range]:
    return [positions[start : start + size] for start in range(0, len(positions), size)]


class Mask(ABC):
    # Whether attention's own `is_causal` says everything.
    is_needless = False

    def __init__(self) -> None:
        self._tiles: dict[tuple[tuple[range, ...], ...], Tiles] = {}

    @abstractmethod
    def _values(self, queries: range, keys: range) -> Tensor:
        """Boolean or additive, `(rows, 1, queries, keys)`."""

    def block(self, queries: range, keys: range, dtype: torch.dtype) -> Tensor:
        """Additive."""
        values = self._values(queries, keys)
        if values.dtype != torch.bool:
            return values.to(dtype)
        return torch.full(values.shape, -torch.inf, dtype=dtype, device=values.device).masked_fill_(values, 0)

    def of_new(self, queries: range, keys: range, dtype: torch.dtype) -> Tensor:
        """`queries` count from the call's first token."""
        return self.block(queries, keys, dtype)

    def tiles(self, queries: Sequence[range], keys: Sequence[range]) -> Tiles:
        """The host waits for the device once, and all layers and both passes share the answer."""
        if (grid := (tuple(queries), tuple(keys))) not in self._tiles:
            pairs = list(product(queries, keys))
            flags = torch.stack([self._flags(*pair) for pair in pairs]).tolist() if pairs else []
            self._tiles[grid] = {
                pair: whole for pair, (some, whole) in zip(pairs, flags, strict=True) if some
            }
        return self._tiles[grid]

    def _flags(self, queries: range, keys: range) -> Tensor:
        values = self._values(queries, keys)
        if values.dtype == torch.bool:
            return torch.stack([values.any(), values.all()])
        return torch.stack([~values.isneginf().all(), ~values.any()])


class LazyMask(Mask):
    """Takes the arguments of a transformers mask function: causality, windows, padding and packing."""

    def __init__(self, **description: Any) -> None:
        super().__init__()
        self._description = description
        self._latest: dict[tuple[range, range, torch.dtype], Tensor] = {}
        self._packed: LazyMask | None = None

    def within(self, documents: Tensor) -> "LazyMask":
        """Hides the other documents' tokens too. All layers of a call pass the same `documents`."""
        if self._packed is None:
            rule = and_masks(self._description["mask_function"], packed_sequence_mask_function(documents))
            never_skipped = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
            self._packed = LazyMask(**self._description | never_skipped | {"mask_function": rule})
        return self._packed

    @cached_property
    def is_needless(self) -> bool:  # type: ignore[override]
        """transformers decides that before it builds the mask, which here has no rows and costs nothing."""
        empty: dict[str, Any] = {
            "batch_size": 0,
            "mask_function": lambda row, *_: row >= 0,
            "use_vmap": False,
        }
        return sdpa_mask(**self._description | empty) is None

    def of_new(self, queries: range, keys: range, dtype: torch.dtype) -> Tensor:
        """Keeps the latest, since all layers ask for the same."""
        if (queries, keys, dtype) not in self._latest:
            first = int(self._description.get("q_offset", 0))
            block = self.block(range(first + queries.start, first + queries.stop), keys, dtype)
            self._latest = {(queries, keys, dtype): block}
        return self._latest[queries, keys, dtype]

    def _values(self, queries: range, keys: range) -> Any:
        extent: dict[str, Any] = {
            "q_offset": queries.start,
            "q_length": len(queries),
            "kv_offset": keys.start,
            "kv_length": len(keys),
            "allow_is_causal_skip": False,
            "allow_is_bidirectional_skip": False,
        }
        return sdpa_mask(**self._description | extent)


class GivenMask(Mask):
    """A mask of four dimensions that the caller made."""

    def __init__(self, mask: Tensor) -> None:
        if mask.shape[1] != 1:
            raise ValueError(f"attention_mask has shape {tuple(mask.shape)}; under cp all heads share one")
        super().__init__()
        self._mask = mask

    def _values(self, queries: range, keys: range) -> Tensor:
        return self._mask[..., queries.start : queries.stop, keys.start : keys.stop]


class PickedKeys(Mask):
    """For sparse attention: the positions that each query sees. `picked` begins with the query `first`."""

    def __init__(self, picked: Tensor, first: int) -> None:
        super().__init__()
        self._picked, self._first = picked, first

    def _values(self, queries: range, keys: range) -> Tensor:
        picked = self._picked.narrow(1, queries.start - self._first, len(queries))
        return build_selection_mask(picked - keys.start, len(keys)).unsqueeze(1)
