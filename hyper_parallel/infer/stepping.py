"""Runs a transformers model step by step, and keeps its cache, mask and positions between the steps.

Only the model knows how its positions go (M-RoPE has four rows of them) and which inputs grow with the
sequence. It says so in two private hooks, which the library calls here and nowhere else.
"""

import inspect
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from hyper_parallel.distributed.context_parallel.attention import attending_across_ranks
from hyper_parallel.distributed.context_parallel.cache import ContextParallelCache
from hyper_parallel.infer.config import GenerationConfig
from hyper_parallel.infer.masks import describe
from hyper_parallel.infer.prefixes import Start

# Arguments of `forward` that the loop sets, or that would contradict it.
_RESERVED = {
    "cache",
    "past_key_values",
    "use_cache",
    "inputs_embeds",
    "labels",
    "logits_to_keep",
    "return_dict",
}
# For each token, the images that it attends to, in a decoder with cross-attention layers.
_CROSS_MASK = "cross_attention_mask"


def check_model(model: Any) -> None:
    if not hasattr(model, "prepare_inputs_for_generation"):
        raise ValueError(f"model={type(model).__name__} is no transformers model with a language-model head")
    if model.config.is_encoder_decoder:
        raise NotImplementedError(
            f"model={type(model).__name__} is an encoder-decoder; generate runs decoders only"
        )


class Stepper:
    """One batch on its way through a model."""

    def __init__(
        self,
        model: Any,
        input_ids: Tensor,
        attention_mask: Tensor,
        model_inputs: Mapping[str, Any],
        config: GenerationConfig,
        start: Start,
    ) -> None:
        accepted = inspect.signature(model.forward).parameters.keys()
        inputs = {name: value for name, value in model_inputs.items() if value is not None}
        # `forward` takes any keyword, so a misspelt or misplaced one would do nothing.
        if unknown := sorted(inputs.keys() - (accepted - _RESERVED)):
            raise ValueError(
                f"{unknown[0]}={describe(inputs[unknown[0]])} is no setting, and no input that generate can "
                f"pass to {type(model).__name__}"
            )
        inputs = {
            name: item.to(input_ids.device) if torch.is_tensor(item) else item
            for name, item in inputs.items()
        }
        inputs["attention_mask"] = attention_mask
        if "position_ids" in accepted and "position_ids" not in inputs:
            inputs["position_ids"] = (
                model._prepare_position_ids_for_generation(input_ids, inputs) + start.positions
            )
        self.mask = torch.cat([start.mask, attention_mask], 1)
        # Attention kernels are faster without a mask.
        inputs["attention_mask"] = None if self.mask.all() else self.mask.to(config.mask_dtype or torch.long)
        if start.cache is not None:
            inputs["cache"] = start.cache
        if _CROSS_MASK in accepted and start.mask.numel():
            inputs |= _cross_mask_after_a_prefix(start, inputs, input_ids.shape[1])
        self._sharded = start.cache if isinstance(start.cache, ContextParallelCache) else None
        self._is_empty = 1 - attention_mask.amax(1, keepdim=True)
        self._start = start
        self._positions = inputs.get("position_ids")
        if "logits_to_keep" in accepted:
            inputs["logits_to_keep"] = 1
        self._model, self._inputs, self._is_first = model, {**inputs, "use_cache": config.use_cache}, True

    def next_logits(self, sequences: Tensor) -> Tensor:
        """`(batch, vocabulary)`. `sequences` is the prompts at first, and one token longer on each call."""
        only_last = self._inputs["use_cache"] and not self._is_first
        arguments = self._model.prepare_inputs_for_generation(
            sequences,
            next_sequence_length=1 if only_last else None,
            is_first_iteration=self._is_first,
            **self._inputs,
        )
        # Phi-3 drops its cache at a certain length, and runs all of `sequences` again.
        if self._start.cache is not None and arguments.get("cache") is None:
            if not self._start.mask.numel():
                self._start.cache.reset()
            arguments["cache"] = self._start.cache
        config = self._model.config.get_text_config()
        with nullcontext() if self._sharded is None else attending_across_ranks(config, self._sharded):
            outputs = self._model(**arguments, return_dict=True)
        self._inputs = self._model._update_model_kwargs_for_generation(
            outputs, self._inputs, is_encoder_decoder=False
        )
        self._is_first = False
        # A model may decline to cache, as it does under gradient checkpointing.
        if outputs.get("cache") is None:
            if self._start.cache is not None:
                raise ValueError(
                    "the model declined its cache, as under activation checkpointing; call model.eval()"
                )
            self._inputs["use_cache"] = False
        return outputs.logits[:, -1]

    def after_the_prompts(self) -> Start:
        """Once `next_logits` has run on them."""
        if (cache := self._inputs.get("cache")) is None:
            raise ValueError("the model kept no cache; it needs use_cache, and no activation checkpointing")
        following = (
            self.mask.sum(1, keepdim=True) if self._positions is None else self._positions[..., -1:] + 1
        )
        if following.ndim == 3:  # after an image, time, height and width all go on from the furthest
            following[-3:] = following[-3:].amax(0)
        cross_mask = self._inputs.get(_CROSS_MASK)
        if cross_mask is not None:  # the model has added the next token's already
            cross_mask = cross_mask[:, : self.mask.shape[1]]
        return Start(cache, self.mask, following - self._is_empty, cross_mask)

    def keep_company(self, sequences: Tensor) -> None:
        """Joins the collectives of one step, with a single token whose result is dropped."""
        self._model(input_ids=sequences[:1, :1], use_cache=True)


def _cross_mask_after_a_prefix(start: Start, inputs: dict[str, Any], tokens: int) -> dict[str, Tensor]:
    """Unless the call says otherwise, the new tokens attend to what the prefix's last one did."""
    if "pixel_values" in inputs:
        raise ValueError(
            "pixel_values can't follow a prefix, since all tokens of this model attend to its images; "
            "pass them to hyper_parallel.infer.prefill"
        )
    if start.cross_mask is None:
        if _CROSS_MASK in inputs:
            raise ValueError(f"{_CROSS_MASK} is given, but the prefix was computed without one")
        return {}
    own = inputs.get(_CROSS_MASK, start.cross_mask[:, -1:].expand(-1, tokens, -1, -1))
    if own.shape != (shape := (len(start.cross_mask), tokens, *start.cross_mask.shape[2:])):
        raise ValueError(f"{_CROSS_MASK} is {describe(own)}, but input_ids after this prefix need {shape}")
    return {_CROSS_MASK: torch.cat([start.cross_mask, own], 1)}
