"""The fewest layers that have every kind of layer of a config."""

import re
from typing import Any

from conformance.families.discovery.config_fields import Values, declared_defaults, is_count
from conformance.families.discovery.sizes import DEPTH

# Fields that say where the kinds change, set so that the first two layers differ.
_ALTERNATING = {
    r"first_k_dense_replace|num_dense_layers|moe_layer_start_index|max_window_layers": 1,
    r"global_attn_every_n_layers|sliding_window_pattern|no_rope_layer_interval|layer_group_size": 2,
    r"(attn|expert)_layer_period": 2,
    r"(attn|expert)_layer_offset": 1,
}


def fewest_layers(config: Any) -> Values:
    defaults = declared_defaults(config)
    depths = {name: vars(config).get(name) for name in defaults if re.fullmatch(DEPTH, name)}
    depths = {name: depth for name, depth in depths.items() if is_count(depth)}
    lists = {
        name: value
        for name, value in vars(config).items()
        if name in defaults
        and isinstance(value, list | tuple)
        and len(value) in depths.values()
        and not _holds_layer_numbers(value)
        # The config derives a uniform list again, and then follows a variant's switches.
        and (isinstance(defaults[name], list | tuple) or any(entry != value[0] for entry in value))
    }
    kept = _covering_layers(list(lists.values()))
    values: Values = dict.fromkeys(depths, len(kept))
    values |= {name: [value[layer] for layer in kept] for name, value in lists.items()}
    for pattern, small in _ALTERNATING.items():
        values |= {
            name: min(default, small)
            for name, default in defaults.items()
            if re.fullmatch(pattern, name) and is_count(default)
        }
    if vars(config).get("mlp_only_layers"):
        values["mlp_only_layers"] = [0]
    if is_count(defaults.get("num_kv_shared_layers")):
        values |= with_kv_sharing(values, len(kept))
    return values


def with_kv_sharing(values: Values, depth: int) -> Values:
    """Every layer once more, reading the keys and values of its twin."""
    doubled = {
        name: 2 * value for name, value in values.items() if isinstance(value, list) and len(value) == depth
    }
    return {**doubled, "num_hidden_layers": 2 * depth, "num_kv_shared_layers": depth}


def _holds_layer_numbers(entries: Any) -> bool:
    return all(type(entry) is int for entry in entries) and 1 < max(entries) < len(entries)


def _covering_layers(lists: list[Any]) -> list[int]:
    """Starts with layer 0, which later layers may depend on."""
    traits = [set(enumerate(map(repr, entries))) for entries in zip(*lists, strict=False)]
    kept = [0]
    while missing := set().union(*traits) - set().union(*(traits[layer] for layer in kept if traits)):
        kept.append(max(range(len(traits)), key=lambda layer: len(traits[layer] & missing)))
    return sorted(kept) if len(kept) > 1 else [0, min(1, len(traits) - 1)]
