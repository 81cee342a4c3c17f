"""Proposes to flip each switch that a config class declares."""

import re
from collections.abc import Iterator
from typing import Any

from conformance.families.discovery import sizes
from conformance.families.discovery.config_fields import (
    Values,
    allowed_by_annotation,
    current_value,
    declared_defaults,
    is_optional,
)
from conformance.families.discovery.layers import with_kv_sharing
from conformance.families.discovery.proposals import Proposal

_NO_SWITCH = re.compile(
    r"^output_(router|attentions)|^return_|logits_to_keep|use_cache|dropout|pdrop|jitter|init|token_(id|index)"
    r"|kernels|mambapy|is_decoder|cross_attention|tie_word_embeddings"
)
# None means "derive it" here, so these are sizes.
_DERIVED = re.compile(rf"\w*head_dim|\w*_heads|vocab_size|{sizes.MLP_WIDTH}|{sizes.EXPERT_WIDTH}")
_OFF_WHEN_UNSET = re.compile(r"cap|clip|limit|window$|lora_rank|chunk_size|latent|floor")
_OFF_AT_ZERO = re.compile(r"shared_(experts|intermediate_size)$|per_layer_input$")
# Low enough to bite on the activations of random weights.
_THRESHOLD = re.compile(r"cap|clip|clamp|limit")
_OTHER_CHOICES: dict[str, list[Any]] = {
    "position_embedding_type": ["rope"],
    "feed_forward_proj": ["gated-gelu"],
    "topk_method": ["group_limited_greedy"],
    "expert_selection_fn": ["sigmoid"],
    "shared_expert_combination_strategy": ["sum"],
    "output_gate_type": ["sigmoid"],
    "mlp_only_layers": [[0]],
    "interleave_moe_layer_step": [2],
    "ple_layer_ids": [[1]],
}
_COMPANIONS: dict[str, Values] = {
    "use_sliding_window": {"sliding_window": sizes.WINDOW, "max_window_layers": 1},
    "topk_method": {"n_group": 2, "topk_group": 1},
    "shared_expert_combination_strategy": {"num_shared_experts": 1},
    "mamba_norm_before_gate": {"mamba_rms_norm": True},
    "ple_layer_ids": {"eos_token_id": 2},
}


def switches(config: Any, base: Values) -> Iterator[Proposal]:
    """`base` holds the keyword arguments that `config` was made from."""
    for name in declared_defaults(config):
        if _NO_SWITCH.search(name):
            continue
        others = _other_values(config, name)
        for value in others:
            companions = _companions(config, base, name) if value else {}
            label = name if len(others) == 1 else re.sub(r"\W", "_", f"{name}_{value}")
            yield Proposal(label, [{name: value, **companions}])
    yield from _absent_kinds_of_layer(config)


def _absent_kinds_of_layer(config: Any) -> Iterator[Proposal]:
    declared = declared_defaults(config)
    attentions, mlps = (current_value(config, name) or [] for name in ("layer_types", "mlp_layer_types"))
    if (
        set(attentions) == {"full_attention"}
        and "sliding_window" in declared
        and "use_sliding_window" not in declared
    ):
        sliding = {"layer_types": ["sliding_attention", *attentions[1:]], "sliding_window": sizes.WINDOW}
        yield Proposal("layer_types+sliding_window", [sliding])
    if set(mlps) == {"sparse"}:
        yield Proposal("mlp_layer_types", [{"mlp_layer_types": ["dense", *mlps[1:]]}])
    if current_value(config, "first_k_dense_replace") == 0:
        yield Proposal("first_k_dense_replace", [{"first_k_dense_replace": 1}])


def _other_values(config: Any, name: str) -> list[Any]:
    value, allowed = current_value(config, name), allowed_by_annotation(config, name)
    if isinstance(value, bool) or (value is None and bool in allowed):
        return [not value]
    if choices := sorted(entry for entry in allowed if isinstance(entry, str)) or _OTHER_CHOICES.get(name):
        return [choice for choice in choices if choice != value]
    if not allowed & {int, float} or _DERIVED.fullmatch(name):
        return []
    if value:
        if _OFF_AT_ZERO.search(name):
            return [0]
        return [None] if is_optional(config, name) and _OFF_WHEN_UNSET.search(name) else []
    if name == "num_kv_shared_layers":
        return [config.num_hidden_layers]
    if small := sizes.small_value(name):
        return [small]
    if float in allowed and (value is None or _THRESHOLD.search(name)):
        return [0.75]
    return []


def _companions(config: Any, base: Values, name: str) -> Values:
    """Fields without which turning `name` on does nothing, or breaks the model."""
    if name in ("num_kv_shared_layers", "use_double_wide_mlp"):
        return with_kv_sharing(base, config.num_hidden_layers)
    declared = declared_defaults(config)
    return {key: value for key, value in _COMPANIONS.get(name, {}).items() if key in declared}
