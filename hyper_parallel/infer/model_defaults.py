"""Turns transformers' generation config into ours, and names what would be lost on the way."""

from dataclasses import replace
from typing import Any

import transformers
from torch import Tensor

from hyper_parallel.infer.config import THE_MODELS_OWN, GenerationConfig

_TRANSFORMERS_NEW_TOKENS = 20
_COPIED = {"do_sample", "use_cache", "repetition_penalty"}
_COPIED_FOR_SAMPLING = {"temperature", "top_k", "top_p"}
_READ = {*_COPIED, *_COPIED_FOR_SAMPLING, "max_length", "max_new_tokens", "eos_token_id", "pad_token_id"}
_OTHER_SAMPLING_FILTERS = {"min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff"}
# These change no token, or act only together with a setting that the loop lacks.
_WITHOUT_EFFECT = {
    *("_from_model_config", "transformers_version", "bos_token_id", "decoder_start_token_id"),
    *("cache_config", "max_cache_len", "compile_config", "disable_compile", "prefill_chunk_size"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits"),
    *("early_stopping", "length_penalty", "num_beam_groups", "diversity_penalty", "low_memory"),
    *("num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold"),
    *("assistant_lookbehind", "target_lookbehind", "max_matching_ngram_size"),
}
# The values that switch a setting off, where those are not None, False, 0 or an empty list.
_OFF: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("num_beams", "num_return_sequences", "typical_p"), (1,)),
    **dict.fromkeys(("encoder_repetition_penalty", "guidance_scale"), (1,)),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "max_time"), ()),
    "cache_implementation": ("dynamic", "static", "hybrid", "hybrid_chunked", "sliding_window"),
}


def converted(own: Any, model: Any, prompt_length: int) -> GenerationConfig:
    """What transformers' `generate` would do with its config `own`, but for what is `not_honoured`."""
    names = _COPIED | _COPIED_FOR_SAMPLING if own.do_sample else _COPIED
    return GenerationConfig(
        max_new_tokens=_new_tokens(own, model, prompt_length),
        **_ids(own),
        **{name: getattr(own, name) for name in names if getattr(own, name) is not None},
    )


def with_the_models_ids(config: GenerationConfig, model: Any) -> GenerationConfig:
    """A copy, so fields that were set after the config was made are validated too."""
    ids = _ids(model.generation_config)
    return replace(config, **{name: ids[name] for name in ids if getattr(config, name) is THE_MODELS_OWN})


def _ids(own: Any) -> dict[str, Any]:
    eos = own.eos_token_id.tolist() if isinstance(own.eos_token_id, Tensor) else own.eos_token_id
    # Some checkpoints say "no pad token" with -1.
    return {"eos_token_id": eos, "pad_token_id": None if own.pad_token_id == -1 else own.pad_token_id}


def not_honoured(own: Any) -> list[str]:
    """Goes by transformers' own list of settings, so that one which it gains later is named too."""
    names = vars(transformers.GenerationConfig()).keys() - _READ - _WITHOUT_EFFECT
    if not own.do_sample:
        names -= _OTHER_SAMPLING_FILTERS
    values = {name: getattr(own, name, None) for name in sorted(names) if not name.startswith("_")}
    return [
        f"{name}={value!r}"
        for name, value in values.items()
        if value is not None and value not in _OFF.get(name, (0, []))
    ]


def _new_tokens(own: Any, model: Any, prompt_length: int) -> int:
    if own.max_new_tokens is not None:
        return own.max_new_tokens
    limit = own.max_length
    if limit is None:
        limit = prompt_length + _TRANSFORMERS_NEW_TOKENS
        limit = min(limit, getattr(model.config, "max_position_embeddings", None) or limit)
    if limit <= prompt_length:
        raise ValueError(
            f"input_ids has {prompt_length} tokens a row, and the settings stop at {limit}; "
            "pass max_new_tokens"
        )
    return limit - prompt_length
