"""The built-in families. Free of torch."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from conformance.families import towers
from conformance.families.recorded import recorded_families
from conformance.families.subject import BASE, Family, Variant, as_fields
from conformance.plan import default_meshes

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
_LACKING_AXES = {"gpt_oss": ("cp",), "deepseek_v3": ("sp", "cp")}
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


def _with_a_tower(name: str, tower: dict[str, Any], variants: Sequence[Variant], **decoder: Any) -> Family:
    rope = {"rope_type": "default", "mrope_section": [2, 1, 1]}
    text = {**_DECODER, **decoder, "rope_parameters": rope}
    return Family(
        name,
        as_fields({"text_config": text, "vision_config": tower, **towers.TOKEN_IDS}),
        (*(towers.in_text_config(variant, tower) for variant in variants), towers.hard_tower(tower)),
        groups=("qwen",),
        sees_images=True,
        axis_cases=default_meshes.tower_quick_level("num_experts" in decoder),
        axis_meshes=default_meshes.tower_full_level("num_experts" in decoder),
    )


def _recorded(family: Family) -> Family:
    """With the axes that the library has for it. A Qwen one has linear attention, and may have a tower."""
    experts = next((each.name for each in family.variants if each.name.endswith("_experts")), None)
    is_qwen = family.name.startswith("qwen")
    lacking = ("pp", "sp", "cp") if is_qwen else _LACKING_AXES.get(family.name, ())
    quick, full = default_meshes.without(lacking, experts)
    family = replace(family, axis_cases=quick, axis_meshes=full)
    if not is_qwen:
        return family
    heads = {"text_config.linear_num_key_heads": 3, "text_config.linear_num_value_heads": 6}
    family = replace(
        family, groups=("qwen",), variants=(*family.variants, _sizes("linear_num_key_heads", **heads))
    )
    if family.name != "qwen3_5":
        return family
    rope = {"rope_type": "default", "mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}
    return replace(
        family,
        tower=as_fields({**towers.nested(towers.LEARNED_POSITIONS), "text_config.rope_parameters": rope}),
        variants=(*family.variants, towers.hard_tower(towers.LEARNED_POSITIONS)),
        axis_cases=(*quick, ("tp=2,encoder_cp=2", "base")),
        axis_meshes=(*full, *default_meshes.CUT_IMAGES_ON_TP),
    )


def _on_every_axis(family: Family) -> Family:
    if family.sees_images:
        return family
    names = {variant.name for variant in family.variants}
    has_experts, has_window = "num_experts" in names, "use_sliding_window" in names
    # Stages of unequal length, a tie across them, and at pp=3 a stage with neither end.
    deep = replace(
        _switch(default_meshes.DEEP, num_hidden_layers=5, tie_word_embeddings=True), only_under_pp=True
    )
    return replace(
        family,
        variants=(*family.variants, deep),
        axis_cases=default_meshes.quick_level(has_experts, has_window),
        axis_meshes=default_meshes.full_level(has_experts),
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
    _with_a_tower("qwen2_vl", towers.PLAIN, (*_EVERY_DECODER, _WINDOW)),
    _with_a_tower("qwen2_5_vl", towers.WINDOWED, (*_EVERY_DECODER, _WINDOW)),
    _with_a_tower("qwen3_vl", towers.DEEPSTACK, (*_EVERY_DECODER, _ATTENTION_BIAS), head_dim=8),
    _with_a_tower(
        "qwen3_vl_moe",
        towers.DEEPSTACK,
        [each for each in (*_EVERY_MOE, _ATTENTION_BIAS) if each.name not in ("head_dim", "norm_topk_prob")],
        head_dim=8,
        **_EXPERTS,
    ),
    Family(
        "llama", as_fields(_DECODER), (*_EVERY_DECODER, _HEAD_DIM, _ATTENTION_BIAS, _switch(mlp_bias=True))
    ),
)
FAMILIES = {
    family.name: family
    for family in (*map(_on_every_axis, _FAMILIES), *map(_recorded, recorded_families().values()))
}
