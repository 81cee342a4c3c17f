"""Keyword arguments that make a config small."""

import re
from typing import Any

import transformers

from conformance.families.discovery import sizes
from conformance.families.discovery.config_fields import (
    Values,
    allowed_by_annotation,
    current_value,
    declared_defaults,
    is_count,
    is_optional,
    nested_configs,
)
from conformance.families.discovery.layers import fewest_layers
from conformance.families.discovery.special_cases import SPECIAL_CASES

# Some default configs leave these unset, although the model needs them.
_NEEDED = "|".join(
    [
        sizes.EXPERT_COUNT,
        sizes.EXPERTS_PER_TOKEN,
        sizes.EXPERT_WIDTH,
        r"num_key_value_heads|head_dim|indexer_\w+",
    ]
)
_MULTIPLIER = re.compile(r"(multiplier|scaling|scaling_factor|_scale|(alpha|beta)_factor)$")
_TEXT_TOKENS = ("bos_token_id", "eos_token_id", "pad_token_id")


def shrink(config: Any, keep_text_tokens: bool) -> Values:
    """`config` is a default one. A padding id is a variant of its own, so it is unset if the model allows."""
    values = (
        _sizes(config) | _multipliers(config) | fewest_layers(config) | _token_ids(config, keep_text_tokens)
    )
    if "is_decoder" in declared_defaults(config):
        values["is_decoder"] = True
    for name, nested in nested_configs(config).items():
        if config.sub_configs.get(name) is transformers.AutoConfig:
            values[f"{name}.model_type"] = nested.model_type
        values |= {f"{name}.{key}": value for key, value in shrink(nested, keep_text_tokens).items()}
    return values | SPECIAL_CASES.get(config.model_type, {})


def _sizes(config: Any) -> Values:
    """Leaves alone what the config derives, so that it follows a variant's sizes."""
    values: Values = {}
    defaults = declared_defaults(config)
    for name, default in defaults.items():
        if (small := sizes.small_value(name)) is None:
            continue
        current = current_value(config, name)
        if is_count(default):
            # A count of 1 is a design, as in multi-query attention. One expert is a placeholder.
            values[name] = 1 if default == 1 and not re.fullmatch(_NEEDED, name) else small
        elif default is None and current is None and re.fullmatch(_NEEDED, name):
            values[name] = small
    if is_count(current_value(config, "sliding_window")) and "sliding_window" in defaults:
        values["sliding_window"] = sizes.WINDOW  # even a derived one is too long
    if "num_key_value_heads" in defaults:
        # Latent attention makes keys for every query head.
        if "kv_lora_rank" in defaults:
            values["num_key_value_heads"] = values.get("num_attention_heads")
        elif defaults["num_key_value_heads"] is None:
            values["num_key_value_heads"] = sizes.small_value("num_key_value_heads")
    return values


def _multipliers(config: Any) -> Values:
    """At their default of 1, a port could leave them out unseen."""
    names = [
        name
        for name, default in declared_defaults(config).items()
        if _MULTIPLIER.search(name) and default == 1 and float in allowed_by_annotation(config, name)
    ]
    return {name: (0.75, 1.25, 0.875, 1.5)[place % 4] for place, name in enumerate(names)}


def _token_ids(config: Any, keep_text_tokens: bool) -> Values:
    values: Values = {}
    names = [name for name in declared_defaults(config) if re.search(r"token_(id|index)$", name)]
    for token, name in enumerate(names, start=1):
        if name in _TEXT_TOKENS and is_optional(config, name) and not keep_text_tokens:
            values[name] = None
        elif name in _TEXT_TOKENS or current_value(config, name) is not None:
            values[name] = token
    return values
