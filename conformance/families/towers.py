"""Small vision towers, and the variants that change them. Free of torch."""

from dataclasses import replace
from typing import Any

from conformance.families.subject import Variant, as_fields

TOKEN_IDS = {"image_token_id": 5, "video_token_id": 6, "vision_start_token_id": 7, "vision_end_token_id": 8}
_SHARED = {"depth": 2, "num_heads": 4, "patch_size": 2}
_WIDTHS = {"hidden_size": 32, "intermediate_size": 40, "out_hidden_size": 64}
PLAIN = {**_SHARED, "embed_dim": 32, "mlp_ratio": 2, "hidden_size": 64}
WINDOWED = {**_SHARED, **_WIDTHS, "window_size": 8, "fullatt_block_indexes": [1]}
LEARNED_POSITIONS = {**_SHARED, **_WIDTHS, "num_position_embeddings": 25}
DEEPSTACK = {**LEARNED_POSITIONS, "depth": 3, "deepstack_visual_indexes": [0, 1]}


def nested(tower: dict[str, Any]) -> dict[str, Any]:
    return {f"vision_config.{key}": value for key, value in tower.items()}


def in_text_config(variant: Variant, tower: dict[str, Any]) -> Variant:
    """The variant for a model whose decoder has a config of its own."""
    fields = {
        key if key == "tie_word_embeddings" else f"text_config.{key}": value for key, value in variant.fields
    }
    if width := fields.get("text_config.hidden_size"):
        fields[f"vision_config.{'out_hidden_size' if 'out_hidden_size' in tower else 'hidden_size'}"] = width
    return replace(variant, fields=tuple(fields.items()))


def hard_tower(tower: dict[str, Any]) -> Variant:
    """Heads that 2 and 4 ranks don't divide, and images of a single patch."""
    width = "embed_dim" if "embed_dim" in tower else "hidden_size"
    fields = nested({"num_heads": 3, width: 24, "spatial_merge_size": 1})
    return Variant("num_heads+spatial_merge_size", as_fields(fields), sees_images=True)
