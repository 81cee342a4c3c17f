"""Fields that only a call with images reads, and that must agree with a small tower's sizes.

They are set only if no images fit without them, since users' snapshots depend on the other configs.
"""

import re
from typing import Any

from conformance.families.discovery.config_fields import Values, declared_defaults
from conformance.families.image_layouts import tower_config

_TAPPED_LAYERS = [0, 1]
# Above the ids that shrinking gives out.
_FREE_TOKEN = 20


def tower_repairs(config: Any) -> Values:
    """For a `config` that is small already, and works on text."""
    values = _joints(config) | _token_ids(config)
    if (tower := getattr(config, "vision_config", None)) is not None:
        values |= {f"vision_config.{name}": value for name, value in _tower(tower).items()}
    return values


def _tower(tower: Any) -> Values:
    fields, values = declared_defaults(tower), Values()
    if "pixel_shuffle_ratio" in fields:  # the projector reads the shuffled patches at the MLP's width
        values["intermediate_size"] = int(tower.hidden_size / tower.pixel_shuffle_ratio**2)
    if "intermediate_layers_indices" in fields:  # whose outputs are joined to the last layer's
        values["intermediate_layers_indices"] = _TAPPED_LAYERS
        values["vision_output_dim"] = tower.hidden_size * (1 + len(_TAPPED_LAYERS))
    if {"window_size", "spatial_merge_size"} <= fields.keys():  # in pixels
        values["window_size"] = 2 * tower.spatial_merge_size * tower.patch_size
    if "scale_factor" in fields:  # so many patches of a side make a token
        values["image_size"] = 2 * tower.scale_factor * tower.patch_size
    small = {"num_global_layers": 2, "attention_heads": 4, "deepstack_visual_indexes": _TAPPED_LAYERS}
    return values | {name: value for name, value in small.items() if name in fields}


def _joints(config: Any) -> Values:
    """Where the tower meets the decoder."""
    fields, tower, values = declared_defaults(config), tower_config(config), Values()
    if "cross_attention_layers" in declared_defaults(config.get_text_config()):
        values |= {"text_config.cross_attention_layers": [1], "text_config.num_hidden_layers": 3}
    if "projector_patch_to_query_dict" in fields:
        patches = (tower.image_size // tower.patch_size) ** 2
        values["projector_patch_to_query_dict"] = {patches: patches // 4}
    if "projection_hidden_size" in fields:  # of a norm before the projector
        values["projection_hidden_size"] = tower.hidden_size
    if "out_hidden_size" in fields and hasattr(tower, "merge_size"):  # a square of patches, side by side
        values["out_hidden_size"] = tower.hidden_size * tower.merge_size**2
    if "insert_layer_id" in fields:  # after which the tower merges patches
        values["insert_layer_id"] = 0
    return values


def _token_ids(config: Any) -> Values:
    """Those that the default config leaves unset, or that lie outside the small vocabulary."""
    vocabulary = range(config.get_text_config().vocab_size)
    names = [
        name
        for name, value in vars(config).items()
        if re.fullmatch(r"(image|vision)\w*_token_id", name) and value not in vocabulary
    ]
    return {name: token for token, name in enumerate(names, start=_FREE_TOKEN)}
