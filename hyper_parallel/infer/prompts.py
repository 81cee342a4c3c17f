"""Checks a batch of prompts. Ranks that share it fail alike, before any collective."""

from typing import Any

import torch
from torch import Tensor

from hyper_parallel.infer.config import GenerationConfig
from hyper_parallel.infer.masks import describe, real_tokens


def check_input_ids(model: Any, input_ids: Tensor) -> None:
    if real_tokens(input_ids, None).numel() == 0:
        raise ValueError(f"input_ids is empty: {describe(input_ids)}")
    if input_ids.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"input_ids has dtype {input_ids.dtype}, not torch.int64 or torch.int32")
    # A split embedding would look such an id up as zeros.
    embedding = model.get_input_embeddings()
    size = getattr(embedding, "num_embeddings", None) or embedding.weight.shape[0]
    outside = set(input_ids[(input_ids < 0) | (input_ids >= size)].tolist())
    # Some models put their placeholders for images beyond the vocabulary.
    outside -= {getattr(model.config, f"{kind}_token_id", None) for kind in ("image", "video", "audio")}
    if outside:
        raise ValueError(f"input_ids holds {min(outside)}, outside the vocabulary of {size} tokens")


def prompt_mask(
    model: Any, input_ids: Tensor, attention_mask: Tensor | None, config: GenerationConfig, is_prefix: bool
) -> Tensor:
    """Long `(batch, seq)`, with a real token at the end of every row. A prefix may have empty rows."""
    if attention_mask is None:
        real = ~_padding_by_id(model, input_ids, config)
        origin = f"input_ids, read without an attention_mask by pad_token_id={config.pad_token_id},"
    else:
        real, origin = real_tokens(input_ids, attention_mask), "attention_mask"
        if (strange := attention_mask[(attention_mask != 0) & (attention_mask != 1)]).numel():
            raise ValueError(f"attention_mask holds {strange[0].item()}, not only 0 and 1")
    if not is_prefix and (rows := _rows_where(~real.any(1))):
        raise ValueError(f"{origin} leaves rows {rows} empty: they are all padding")
    if rows := _rows_where(~real[:, -1] & real.any(1)):
        raise ValueError(f"{origin} has right padding in rows {rows}; tokenize with padding_side='left'")
    return real.long()


def _padding_by_id(model: Any, input_ids: Tensor, config: GenerationConfig) -> Tensor:
    pad = config.pad_token_id
    # After a prefix, the ids are in the middle of a text.
    if pad is None or pad in config.eos_token_ids or config.prefix_past_key_values is not None:
        return torch.zeros_like(input_ids, dtype=torch.bool)
    is_pad = input_ids == pad
    if pad == model.generation_config.pad_token_id:
        return is_pad
    # Another pad id than the model's may be text too, so it counts only where padding would be.
    return is_pad.cumprod(1).bool()


def _rows_where(condition: Tensor) -> list[int]:
    return condition.nonzero().flatten().tolist()
