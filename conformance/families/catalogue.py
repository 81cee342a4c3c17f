"""The built-in families. Free of torch."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from conformance.families import towers, usage
from conformance.families.recorded import recorded_families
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
# Stages of unequal length, a tie across them, and at pp=3 a stage with neither end.
_DEEP = replace(_switch(num_hidden_layers=5, tie_word_embeddings=True), only_under_pp=True)
_LINEAR_HEADS = _sizes(
    "linear_num_key_heads", **{"text_config.linear_num_key_heads": 3, "text_config.linear_num_value_heads": 6}
)
_OPTIONAL_TOWER = {
    **towers.nested(towers.LEARNED_POSITIONS),
    "text_config.rope_parameters": {
        "rope_type": "default",
        "mrope_section": [2, 1, 1],
        "partial_rotary_factor": 1.0,
    },
}
_QWEN = ("qwen",)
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


def _usages(fields: dict[str, Any]) -> tuple[Variant, ...]:
    return usage.OF_EVERY_MODEL + (usage.OF_EXPERTS if "num_experts" in fields else ())


def _text(name: str, fields: dict[str, Any], variants: Sequence[Variant], **traits: Any) -> Family:
    return Family(name, as_fields({**_DECODER, **fields}), (*variants, _DEEP, *_usages(fields)), **traits)


def _with_a_tower(
    name: str, tower: dict[str, Any], fields: dict[str, Any], variants: Sequence[Variant], **traits: Any
) -> Family:
    text = {**_DECODER, **fields, "rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1]}}
    return Family(
        name,
        as_fields({"text_config": text, "vision_config": tower, **towers.TOKEN_IDS}),
        (
            *(towers.in_text_config(each, tower) for each in variants),
            towers.hard_tower(tower),
            *_usages(fields),
        ),
        groups=_QWEN,
        sees_images=True,
        **traits,
    )


def _recorded(name: str, *more: Variant, **traits: Any) -> Family:
    return replace(_RECORDED[name], variants=(*_RECORDED[name].variants, *more), **traits)


_RECORDED = recorded_families()
# Between them, the crossed meshes have every pair of axes.
_FAMILIES = (
    _text("qwen2", {}, (*_EVERY_DECODER, _HEAD_DIM, _WINDOW), groups=_QWEN, crossed_mesh="pp=2,cp=2"),
    _text(
        "qwen3",
        {"head_dim": 8},
        (*_EVERY_DECODER, _HEAD_DIM, _WINDOW, _ATTENTION_BIAS),
        groups=_QWEN,
        crossed_mesh="fsdp=2,tp=2,sp=1",
    ),
    _text(
        "qwen2_moe",
        {**_EXPERTS, "shared_expert_intermediate_size": 40},
        (*_EVERY_MOE, _WINDOW, _switch(qkv_bias=False), _sizes(shared_expert_intermediate_size=43)),
        groups=_QWEN,
        crossed_mesh="dp=2,cp=2,ep=2",
    ),
    _text(
        "qwen3_moe",
        _EXPERTS,
        (
            *_EVERY_MOE,
            _ATTENTION_BIAS,
            _switch("use_sliding_window", use_sliding_window=True, sliding_window=5),
        ),
        groups=_QWEN,
        crossed_mesh="cp=2,tp=2,ep=2,sp=1",
    ),
    _with_a_tower(
        "qwen2_vl", towers.PLAIN, {}, (*_EVERY_DECODER, _WINDOW), crossed_mesh="dp=2,tp=2,encoder_cp=2"
    ),
    _with_a_tower(
        "qwen2_5_vl", towers.WINDOWED, {}, (*_EVERY_DECODER, _WINDOW), crossed_mesh="cp=2,tp=2,encoder_cp=4"
    ),
    _with_a_tower(
        "qwen3_vl",
        towers.DEEPSTACK,
        {"head_dim": 8},
        (*_EVERY_DECODER, _ATTENTION_BIAS),
        crossed_mesh="fsdp=2,cp=2,encoder_cp=2",
    ),
    _with_a_tower(
        "qwen3_vl_moe",
        towers.DEEPSTACK,
        {"head_dim": 8, **_EXPERTS},
        [each for each in (*_EVERY_MOE, _ATTENTION_BIAS) if each.name not in ("head_dim", "norm_topk_prob")],
        crossed_mesh="fsdp=2,tp=2,ep=4,encoder_cp=2",
    ),
    _text(
        "llama",
        {},
        (*_EVERY_DECODER, _HEAD_DIM, _ATTENTION_BIAS, _switch(mlp_bias=True)),
        crossed_mesh="pp=2,tp=2,sp=1",
    ),
    _recorded("mistral", crossed_mesh="pp=2,dp=2"),
    _recorded("mixtral", crossed_mesh="pp=2,fsdp=2,ep=2"),
    _recorded("gemma3_text", crossed_mesh="fsdp=2,cp=2"),
    _recorded("phi3", crossed_mesh="fsdp=2,tp=2"),
    _recorded("gpt_oss", crossed_mesh="dp=2,tp=2,sp=1"),
    _recorded("deepseek_v3", crossed_mesh="pp=2,tp=2"),
    _recorded(
        "qwen3_5",
        _LINEAR_HEADS,
        towers.hard_tower(towers.LEARNED_POSITIONS),
        groups=_QWEN,
        tower=as_fields(_OPTIONAL_TOWER),
        crossed_mesh="fsdp=2,tp=2",
    ),
    _recorded("qwen3_5_moe", _LINEAR_HEADS, groups=_QWEN, crossed_mesh="dp=2,fsdp=2,ep=2"),
    _recorded("qwen4", _LINEAR_HEADS, groups=_QWEN, crossed_mesh="dp=2,fsdp=2"),
    _recorded("qwen4_moe", _LINEAR_HEADS, groups=_QWEN, crossed_mesh="dp=2,tp=2"),
)
FAMILIES = {family.name: family for family in _FAMILIES}
