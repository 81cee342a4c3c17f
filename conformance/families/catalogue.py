"""The built-in families. Free of torch."""

from dataclasses import replace
from typing import Any

from conformance.families import axis_meshes
from conformance.families.subject import BASE, Family, Variant, as_fields

# Unlike sizes, so that no mix-up of two of them goes unseen. 2 and 4 divide them all.
_DECODER = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "bos_token_id": None,
    "eos_token_id": None,
}
_TOWER = {
    "depth": 2,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_heads": 4,
    "out_hidden_size": 64,
    "patch_size": 2,
    "window_size": 8,
    "fullatt_block_indexes": [1],
}


def _switch(name: str | None = None, **fields: Any) -> Variant:
    return Variant(name or "+".join(fields), as_fields(fields))


def _sizes(name: str | None = None, **fields: Any) -> Variant:
    return replace(_switch(name, **fields), about_sizes=True)


_YARN = {"rope_type": "yarn", "rope_theta": 300.0, "factor": 4.0, "original_max_position_embeddings": 8192}
_TIED = _switch(tie_word_embeddings=True)
_HEAD_DIM = _switch(head_dim=12)
_ATTENTION_BIAS = _switch(attention_bias=True)
_WINDOW = _switch("use_sliding_window", use_sliding_window=True, sliding_window=5, max_window_layers=1)
_EVERY_DECODER = (
    BASE,
    _TIED,
    _switch(pad_token_id=61),
    # Values that a port may have hard-coded, or left out.
    _switch(
        "rope_parameters+rms_norm_eps",
        rms_norm_eps=0.05,
        **{f"rope_parameters.{key}": value for key, value in _YARN.items()},
    ),
    Variant("sequence_length", odd_lengths=True),
    _sizes("num_key_value_heads", num_key_value_heads=1),
    # At tp=4, pairs of ranks share a key/value head.
    _sizes("num_key_value_heads_2", num_key_value_heads=2),
    _sizes("num_attention_heads", num_attention_heads=9, num_key_value_heads=3, hidden_size=72),
    # At tp=2 the query heads divide, and the cut runs through a group.
    _sizes("num_attention_heads_6", num_attention_heads=6, num_key_value_heads=3, hidden_size=48),
    _sizes(vocab_size=97),
    _sizes(intermediate_size=83),
)
_EXPERTS = {
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 24,
    "router_aux_loss_coef": 0.1,
}
_EVERY_MOE = (
    *(variant for variant in _EVERY_DECODER if variant.name != "intermediate_size"),
    _HEAD_DIM,
    _switch(norm_topk_prob=True),
    _switch(mlp_only_layers=[0]),
    _sizes(num_experts=7),
    _sizes(moe_intermediate_size=27),
)


def _in_text_config(variant: Variant) -> Variant:
    """The variant for a model whose decoder has a config of its own."""
    fields = {
        key if key == "tie_word_embeddings" else f"text_config.{key}": value for key, value in variant.fields
    }
    if width := fields.get("text_config.hidden_size"):
        fields["vision_config.out_hidden_size"] = width
    return replace(variant, fields=tuple(fields.items()))


def _on_every_axis(family: Family) -> Family:
    if family.sees_images:
        return family
    names = {variant.name for variant in family.variants}
    has_experts, has_window = "num_experts" in names, "use_sliding_window" in names
    # Stages of unequal length, a tie across them, and at pp=3 a stage with neither end.
    deep = replace(
        _switch(axis_meshes.DEEP, num_hidden_layers=5, tie_word_embeddings=True), only_under_pp=True
    )
    return replace(
        family,
        variants=(*family.variants, deep),
        axis_cases=axis_meshes.quick_level(has_experts, has_window),
        axis_meshes=axis_meshes.full_level(has_experts),
    )


_FAMILIES = (
    Family("qwen2", as_fields(_DECODER), (*_EVERY_DECODER, _HEAD_DIM, _WINDOW), groups=("qwen",)),
    Family(
        "qwen3",
        as_fields({**_DECODER, "head_dim": 8}),
        (*_EVERY_DECODER, _HEAD_DIM, _WINDOW, _ATTENTION_BIAS),
        groups=("qwen",),
    ),
    Family(
        "qwen2_moe",
        as_fields({**_DECODER, **_EXPERTS, "shared_expert_intermediate_size": 40}),
        (*_EVERY_MOE, _WINDOW, _switch(qkv_bias=False), _sizes(shared_expert_intermediate_size=43)),
        groups=("qwen",),
    ),
    Family(
        "qwen3_moe",
        as_fields({**_DECODER, **_EXPERTS}),
        (
            *_EVERY_MOE,
            _ATTENTION_BIAS,
            _switch("use_sliding_window", use_sliding_window=True, sliding_window=5),
        ),
        groups=("qwen",),
    ),
    Family(
        "qwen2_5_vl",
        as_fields(
            {
                "text_config": {
                    **_DECODER,
                    "rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1]},
                },
                "vision_config": _TOWER,
                "image_token_id": 5,
                "video_token_id": 6,
                "vision_start_token_id": 7,
                "vision_end_token_id": 8,
            }
        ),
        tuple(map(_in_text_config, (*_EVERY_DECODER, _WINDOW))),
        groups=("qwen",),
        sees_images=True,
    ),
    Family(
        "llama", as_fields(_DECODER), (*_EVERY_DECODER, _HEAD_DIM, _ATTENTION_BIAS, _switch(mlp_bias=True))
    ),
)
FAMILIES = {family.name: _on_every_axis(family) for family in _FAMILIES}
