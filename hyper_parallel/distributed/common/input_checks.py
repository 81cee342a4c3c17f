"""Inputs that don't fit a call or the vocabulary. One process would raise, but a rank sees only a part."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

IGNORED = -100


def tokens_of(call: Mapping[str, Any]) -> Any:
    return call.get("inputs_embeds" if call.get("input_ids") is None else "input_ids")


def has_a_cache(call: Mapping[str, Any]) -> bool:
    return call.get("cache") is not None or call.get("past_key_values") is not None


def require_fitting_inputs(call: Mapping[str, Any]) -> None:
    if not isinstance(tokens := tokens_of(call), Tensor) or tokens.ndim < 2:
        return
    rows, length = tokens.shape[:2]
    for name, fits in (("position_ids", _positions_fit), ("attention_mask", _mask_fits)):
        if isinstance(given := call.get(name), list | tuple):
            raise ValueError(f"{name} is a {type(given).__name__}, not a tensor")
        # A mask may be no tensor, and with a cache it covers earlier tokens too.
        is_judged = isinstance(given, Tensor) and (name == "position_ids" or not has_a_cache(call))
        if is_judged and not fits(call[name], rows, length):
            raise ValueError(
                f"{name} has shape {tuple(call[name].shape)}, for {rows} rows of {length} tokens"
            )


def require_known_ids(ids: Tensor, vocab_size: int) -> None:
    """Any other id is in no rank's rows, and would silently embed as zeros."""
    if (unknown := (ids < 0) | (ids >= vocab_size)).any():
        raise ValueError(f"input_ids holds {ids[unknown][0].item()}, outside the vocabulary of {vocab_size}")


def require_classes(targets: Tensor, vocab_size: int, ignore_index: int = IGNORED) -> None:
    """Any other label would be in no rank's columns, and silently count as a logit of 0."""
    if (unknown := (targets != ignore_index) & ((targets < 0) | (targets >= vocab_size))).any():
        raise ValueError(f"labels holds {targets[unknown][0].item()}, outside the vocabulary of {vocab_size}")


def with_a_whole_mask(call: dict[str, Any]) -> dict[str, Any]:
    """A padding mask that fits, but is too small, hides nothing."""
    mask, tokens = call.get("attention_mask"), tokens_of(call)
    if not isinstance(mask, Tensor) or mask.ndim == 4 or tokens is None or has_a_cache(call):
        return call
    is_whole = mask.shape[1:] == tokens.shape[1:2] and len(mask) >= len(tokens)
    return call if is_whole else call | {"attention_mask": mask.new_ones(tokens.shape[:2])}


def _positions_fit(positions: Tensor, rows: int, length: int) -> bool:
    return _broadcasts(positions.shape[-2:], (rows, length))


def _mask_fits(mask: Tensor, rows: int, length: int) -> bool:
    if mask.ndim == 4:
        return _broadcasts((len(mask), *mask.shape[2:]), (rows, length, length))
    if mask.ndim == 2 and len(mask) >= rows and mask.shape[1] == length:
        return True
    return mask.shape[-1] <= length and bool(mask.all())  # transformers drops one that hides nothing


def _broadcasts(sizes: Sequence[int], wanted: Sequence[int]) -> bool:
    return len(sizes) == len(wanted) and all(
        size in (1, each) for size, each in zip(sizes, wanted, strict=True)
    )
