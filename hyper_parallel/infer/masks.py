"""Positions and attention masks for padded batches."""

import reprlib

import torch
from torch import Tensor


def build_position_ids(input_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
    """Long `(batch, seq)`, counting each row's real tokens from 0. Padding gets 0."""
    real = real_tokens(input_ids, attention_mask)
    return (real.cumsum(-1) - 1).masked_fill(~real, 0)


def build_causal_mask(
    input_ids: Tensor, attention_mask: Tensor | None = None, dtype: torch.dtype = torch.float32
) -> Tensor:
    """Additive `(batch, 1, seq, seq)`, with -inf on the future and on padded keys.

    A padded query's row is all 0, so that its softmax stays finite.
    """
    real = real_tokens(input_ids, attention_mask)
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
        raise ValueError(f"dtype={dtype!r} is no floating-point torch.dtype, so it can't hold -inf")
    index = torch.arange(real.shape[1], device=real.device)
    is_future = index > index[:, None]
    hidden = (is_future | ~real[:, None, None, :]) & real[:, None, :, None]
    return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)


def append_attention_mask(attention_mask: Tensor | None, next_tokens: Tensor) -> Tensor | None:
    """The mask with ones for `next_tokens`, which is `(batch,)` or `(batch, new)`. None for None."""
    if attention_mask is None:
        return None
    _check_two_dimensions("attention_mask", attention_mask)
    rows = len(attention_mask)
    if not torch.is_tensor(next_tokens) or next_tokens.ndim not in (1, 2) or len(next_tokens) != rows:
        raise ValueError(f"next_tokens is {describe(next_tokens)}, not ({rows},) or ({rows}, new)")
    count = next_tokens.shape[1] if next_tokens.ndim == 2 else 1
    return torch.cat([attention_mask, attention_mask.new_ones(rows, count)], dim=1)


def real_tokens(input_ids: Tensor, attention_mask: Tensor | None) -> Tensor:
    """True where a token is no padding, on the ids' device. Checks both shapes."""
    _check_two_dimensions("input_ids", input_ids)
    if attention_mask is None:
        return torch.ones_like(input_ids, dtype=torch.bool)
    if not torch.is_tensor(attention_mask) or attention_mask.shape != input_ids.shape:
        raise ValueError(
            f"attention_mask is {describe(attention_mask)}, but input_ids is {describe(input_ids)}"
        )
    return attention_mask.to(input_ids.device, torch.bool)


def describe(value: object) -> str:
    """For a message about something that should be a tensor of some shape."""
    return f"a tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else reprlib.repr(value)


def _check_two_dimensions(name: str, value: Tensor) -> None:
    if not torch.is_tensor(value) or value.ndim != 2:
        raise ValueError(f"{name} is {describe(value)}, not a 2-D tensor (batch, seq)")
