"""Small configs for the heads beside the causal one.

These rules are apart, since users' snapshots of a type's causal head depend on that one's config.
"""

import inspect
import re
import sys
from collections.abc import Iterator
from typing import Any

import transformers

from conformance.families.classes import class_names
from conformance.families.discovery.config_fields import Values, declared_defaults, is_count, nested_configs
from conformance.families.discovery.images import small_tower
from conformance.families.discovery.shrinking import shrink
from conformance.families.heads import Head
from conformance.families.prompts import START

CLASSES = 12
_SMALL = {
    r"dim|d_embed|(input|output)_embedding_size|true_hidden_size": 64,
    r"hidden_dim|d_inner|mlp_dim": 80,
    r"d_kv|d_head": 8,
    r"(num_(de|en)coder|(de|en)coder_num_hidden|speech_encoder)_layers": 2,
    r"num_(de|en)coder_attention_heads|(de|en)coder_num_(attention|key_value)_heads": 8,
    # Short rows must reach the buckets that grow with the distance.
    r"relative_attention_num_buckets": 12,
    r"relative_attention_max_distance": 20,
    r"num_mel_bins|input_feat_per_channel": 10,
    r"conv_channels": 24,
    r"attention_window": 4,
    # What a tower hands to the decoder has the decoder's width.
    r"out_hidden_size|projection_dim|text_hidden_size": 64,
    r"(vision|projector)_(output|input|hidden)_(dim|size)": 64,
    r"num_position_embeddings": 25,
    r"resampler_n_latents": 5,
    r"resampler_(n_heads|head_dim)": 8,
    r"resampler_depth": 2,
    r"(de|en)coder_sparse_step": 2,
}
# Random in training, and no dropout.
_SKIPPED_BLOCKS = r"drop_path\w*|drop_connect_rate"
# A tower of one stage, and then of several, each of which halves the image.
_IMAGES = ({"image_size": 12, "patch_size": 2}, {"image_size": 32}, {"image_size": 64})
_TWO_TILES = [[12, 24], [24, 12]]
_TOWER_LAYERS = {"vision_feature_layer": [-2, -1], "deepstack_visual_indexes": [0, 1]}
# Shares of a rotary table for time, height and width. The code's default fits only a full-sized head.
_SECTIONS = {"rope_type": "default", "mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}
_FIRST_STAGE = 16
_BY_STAGE = {
    r"depths?": lambda stage: 2,
    r"hidden_sizes|embed_dims?": lambda stage: _FIRST_STAGE * (stage + 1),
    r"num_(attention_)?heads": lambda stage: 4,
}


def candidates(default: Any, head: Head) -> Iterator[Values]:
    """In the order of trial."""
    if head is Head.IMAGE_CLASSIFICATION:
        values = _shrunk(default, False) | {"num_labels": CLASSES}
        values["architectures"] = [class_names(head)[default.model_type]]  # some types have several
        if "depths" in declared_defaults(default):  # each stage doubles the width
            values |= _everywhere(default, {"embed_dim": _FIRST_STAGE})
        yield from (values | _everywhere(default, images) for images in _IMAGES)
    elif default.is_encoder_decoder:  # which makes its decoder's ids from the labels, with these two tokens
        values = _shrunk(default, True) | {START: 9}
        values.setdefault("pad_token_id", 10)
        if is_count(declared_defaults(default).get("num_mel_bins")):
            values |= _everywhere(default, {"max_source_positions": 18})
        yield values | _everywhere(default, _IMAGES[0])
    else:
        tower = _tower(default) if head is Head.IMAGE_TEXT else {}
        sections = {"text_config.rope_parameters": _SECTIONS}
        for rotary in (sections, {}) if _has_rotary_sections(default, head) else ({},):
            yield from (_shrunk(default, keeps_tokens) | tower | rotary for keeps_tokens in (False, True))


def _tower(default: Any) -> Values:
    return small_tower(default) | _everywhere(default, _IMAGES[0] | {"image_grid_pinpoints": _TWO_TILES})


def _has_rotary_sections(default: Any, head: Head) -> bool:
    model_class = getattr(transformers, class_names(head)[default.model_type])
    return "mrope_section" in inspect.getsource(sys.modules[model_class.__module__])


def _shrunk(default: Any, keep_text_tokens: bool) -> Values:
    values = shrink(default, keep_text_tokens)
    values.pop("is_decoder", None)  # which would make an encoder causal
    for prefix, config in parts(default):
        for name, value in declared_defaults(config).items():
            if (small := _small(name, value)) is not None:
                values[prefix + name] = small
    return values


def _small(name: str, default: Any) -> Any:
    if isinstance(default, float):
        return 0.0 if re.fullmatch(_SKIPPED_BLOCKS, name) else None
    if name == "apply_spec_augment" and default:
        return False
    if isinstance(default, list | tuple):
        if re.fullmatch(_SKIPPED_BLOCKS, name):
            return [0.0] * len(default)
        if name in _TOWER_LAYERS:
            return _TOWER_LAYERS[name]
        rule = next((rule for pattern, rule in _BY_STAGE.items() if re.fullmatch(pattern, name)), None)
        return [rule(stage) for stage in range(len(default))] if rule else None
    sizes = (small for pattern, small in _SMALL.items() if re.fullmatch(pattern, name))
    return next(sizes, None) if is_count(default) else None


def _everywhere(default: Any, values: Values) -> Values:
    """In each part of the config that declares them."""
    return {
        prefix + name: value
        for prefix, config in parts(default)
        for name, value in values.items()
        if name in declared_defaults(config)
    }


def parts(config: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    yield prefix, config
    for name, nested in nested_configs(config).items():
        yield from parts(nested, f"{prefix}{name}.")
