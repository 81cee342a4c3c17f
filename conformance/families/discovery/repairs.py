"""Further small configs for a head beside the causal one, tried when none of `other_heads` works.

They are apart, since users' snapshots depend on the configs that work without them.
"""

import re
from collections.abc import Iterator
from typing import Any

from conformance.families.discovery.config_fields import (
    Values,
    current_value,
    declared_defaults,
    is_count,
)
from conformance.families.discovery.other_heads import parts
from conformance.families.discovery.special_cases import REPAIRS

# One width for all, since many such fields must equal another.
_WIDTH = 64
_WIDTHS = re.compile(
    r"\w*(hidden|intermediate|bottleneck|codebook|forward|adapter_input)_size|\w*_dims?|\w*_(channels|units)"
    r"|num_embeddings|d_latents|hidden_sizes"
)
_NO_WIDTH = re.compile(r"\w*(head|patch)_dim|num_channels")
_AT_MOST = {
    r"num_filters|num_groups|upsample_groups": 2,
    r"channel_multiplier": 1,
    r"\w*_layers|num_self_attends_per_block|num_feedforward_networks|index_kpool": 2,
    r"(stage_)?num_(res_)?blocks?(_repeats)?|stage_numb_of_layers": 2,
    r"num_latents|attention_head_size": 8,
    r"max_image_size|max_img_size": 16,
}
# In the place of odd sizes, for models that halve them several times.
_EVEN = {"num_mel_bins": 16, "window_size": 2}
# What makes a model large, or says which one it is.
_NEVER_RESTORED = re.compile(
    r"model_type|architectures|num_labels|token_i|vocab_size|^(hidden|image)_size$|layers$"
)
_LAYER_NUMBER = re.compile(r"\w*_layer(_id)?|\w*_attn_indexes|\w*_target_layers")
_SECTIONS = "mrope_section"
# Shares of a rotary table. Some models need as many for height as for width, and some rotate half as much.
_OTHER_SECTIONS = ([2, 1, 1], [1, 1, 2], [0, 1, 1])


def repaired(default: Any, candidates: list[Values]) -> Iterator[Values]:
    """In the order of trial. At last one field after another keeps the value of the `default` config."""
    mended = [_mended(default, values) for values in candidates]
    yield from mended
    if hasattr(text := default.get_text_config(), "rope_parameters") and text is not default:
        for sections in _OTHER_SECTIONS:
            rotary = {"rope_type": "default", _SECTIONS: sections, "partial_rotary_factor": 1.0}
            yield mended[0] | {"text_config.rope_parameters": rotary}
    last = mended[-1]
    for name in dict.fromkeys(key.rpartition(".")[2] for key in last):
        if not _NEVER_RESTORED.search(name):
            yield {key: value for key, value in last.items() if key.rpartition(".")[2] != name}


def _mended(default: Any, values: Values) -> Values:
    mended = dict(values)
    for prefix, config in parts(default):
        for name in declared_defaults(config):
            usual, key = current_value(config, name), prefix + name
            if (small := _small(name, usual, values.get(key, usual), key in values)) is not None:
                mended[key] = small
        # A config gives its parts these only if it gets no fields for them.
        for part, spec in getattr(config, "sub_configs_defaults", {}).items():
            given = {f"{prefix}{part}.{name}": value for name, value in (spec.init_kwargs or {}).items()}
            mended = {key: value for key, value in given.items() if _is_a_switch(value)} | mended
    for prefix, config in parts(default):
        mended |= {prefix + name: value for name, value in REPAIRS.get(config.model_type, {}).items()}
    return mended


def _small(name: str, usual: Any, value: Any, is_set: bool) -> Any:
    """None leaves the field as it is."""
    is_list = isinstance(usual, list | tuple)
    if is_list and is_count(value):  # a size for each side, or for each stage
        return [value] * len(usual)
    entries = list(value) if is_list else [value]
    if not entries or not all(type(each) is int for each in entries):
        return None
    if re.fullmatch(r"hidden_size|embed_dim", name) and is_set and not is_list:
        return _WIDTH if value == _WIDTH // 2 else None
    if is_set:
        return _EVEN.get(name)
    if _LAYER_NUMBER.fullmatch(name):
        small = [min(each, 1) for each in entries]
    elif _WIDTHS.fullmatch(name) and not _NO_WIDTH.fullmatch(name):
        small = [min(each, _WIDTH) for each in entries]
    else:
        limits = [most for pattern, most in _AT_MOST.items() if re.fullmatch(pattern, name)]
        small = [min([each, *limits]) for each in entries]
    return None if small == entries else small if is_list else small[0]


def _is_a_switch(value: Any) -> bool:
    return isinstance(value, bool | str) or (type(value) is int and value <= 2)
