"""Proposes the conditions that are hard for any decoder: tied weights, a padding id, awkward sizes."""

import re
from collections.abc import Iterator
from typing import Any

from conformance.families.discovery import sizes
from conformance.families.discovery.config_fields import (
    Values,
    current_value,
    declared_defaults,
    is_count,
    own_name,
)
from conformance.families.discovery.proposals import Proposal


def hard_variants(config: Any, has_two_stacks: bool) -> Iterator[Proposal]:
    yield Proposal(
        "tie_word_embeddings", [{"tie_word_embeddings": not current_value(config, "tie_word_embeddings")}]
    )
    yield Proposal("pad_token_id", [{"pad_token_id": 61}])
    # Several models read head_dim although their config doesn't declare it. Partial rotation may need 16.
    yield Proposal("head_dim", [_with_twins(config, {"head_dim": size}) for size in (12, 16, 32)])
    yield from _head_counts(config, has_two_stacks)
    vocabularies = _counts(config, r"(unpadded_)?vocab_size(_per_layer_input)?")
    yield _sizes("vocab_size", dict.fromkeys(vocabularies, 97))
    for name in _counts(config, rf"\w*intermediate_size\w*|{sizes.MLP_WIDTH}|{sizes.EXPERT_WIDTH}"):
        yield _sizes(name, {name: current_value(config, name) // 4 * 4 + 3})
    # The width is derived here, or kept for each layer.
    if not is_count(current_value(config, "intermediate_size")):
        for name in sorted({"intermediate_size", "n_inner"} & declared_defaults(config).keys()):
            yield _sizes(name, {name: 83})
    yield from _expert_counts(config)


def _head_counts(config: Any, has_two_stacks: bool) -> Iterator[Proposal]:
    heads, kv_heads, hidden = (
        own_name(config, name) for name in ("num_attention_heads", "num_key_value_heads", "hidden_size")
    )
    grouped = kv_heads in declared_defaults(config) and not (has_two_stacks and kv_heads == heads)
    of_stacks = _counts(config, r"\w*(de|en)coder_\w*attention_heads") if has_two_stacks else []
    if grouped:
        yield _sizes("num_key_value_heads", _with_twins(config, {kv_heads: 1}))
        # At tp=4, pairs of ranks share a key/value head.
        yield _sizes("num_key_value_heads_2", _with_twins(config, {kv_heads: 2}))
    # With 6, the query heads divide at tp=2, and the cut runs through a group.
    for name, count in (("num_attention_heads", 9), ("num_attention_heads_6", 6)):
        groups = [{kv_heads: 3}, {kv_heads: count}, {}] if grouped else [{}]
        # Where other sizes are tied to the hidden size, it has to stay.
        widths: list[Values] = [{hidden: 8 * count, **_mamba_heads(config, count)}, {}]
        attempts = [
            _with_twins(config, {**dict.fromkeys([heads, *of_stacks], count), **group, **width})
            for width in widths
            for group in groups
        ]
        yield _sizes(name, *attempts)


def _expert_counts(config: Any) -> Iterator[Proposal]:
    for experts in _counts(config, sizes.EXPERT_COUNT)[:1]:
        for per_token in _counts(config, sizes.EXPERTS_PER_TOKEN)[:1]:
            # So many that some get no token. A product-key router needs a square.
            yield _sizes(f"{experts}+{per_token}", *({experts: count, per_token: 1} for count in (32, 36)))
        yield _sizes(experts, {experts: 6}, {experts: 9})


def _mamba_heads(config: Any, count: int) -> Values:
    names = _counts(config, "mamba_n_heads")
    return {"mamba_n_heads": count, "mamba_n_groups": 1} if names else {}


def _with_twins(config: Any, values: Values) -> Values:
    """Some configs size their sliding layers apart."""
    declared = declared_defaults(config)
    return values | {f"swa_{name}": value for name, value in values.items() if f"swa_{name}" in declared}


def _counts(config: Any, pattern: str) -> list[str]:
    return [
        name
        for name in declared_defaults(config)
        if re.fullmatch(pattern, name) and is_count(current_value(config, name))
    ]


def _sizes(name: str, *attempts: Values) -> Proposal:
    return Proposal(name, list(attempts), about_sizes=True)
