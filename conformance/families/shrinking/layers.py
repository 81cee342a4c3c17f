"""Picks the few layers that keep a stack's kinds of layer, and their pattern."""

import re
from collections.abc import Hashable, Sequence
from typing import Any

from torch import nn

from conformance.families.discovery.config_fields import Values
from conformance.families.discovery.sizes import DEPTH, small_value
from conformance.families.shrinking.counts import counts_named, first_count
from conformance.families.shrinking.outline import values_of

# Five sliding layers and a full one still fit.
_LONGEST_PATTERN = 6
_LAYER_NUMBERS = re.compile(r"(layers|layer_ids|layer_list|indices|indexes|idxs?)$")
_LEADING_LAYERS = r"first_k_dense_replace|(n|num)_dense_layers|moe_layer_start_index|max_window_layers"
_TRAILING_LAYERS = r"num_kv_shared_layers"
_MOST_KINDS = 4
_STRUCTURAL_COUNTS = ("num_key_value_groups", "top_k")


def _depth_of(values: Values) -> int:
    name = first_count(values, "num_hidden_layers", "decoder_layers", DEPTH)
    return values[name] if name else 0


def layer_kinds(model: nn.Module, config: Any, original: Values) -> list[Hashable]:
    """For each layer of `config`: what it is made of in `model`, and what the config's lists say of it.

    The `original` tells which lists are about layers. With two layers, any pair would seem to be.
    """
    values = values_of(config)
    depth, full_depth = _depth_of(values), _depth_of(original)
    traits: list[list[Any]] = [list(map(_structure, stack)) for stack in _stacks(model, config, depth)]
    for name, value in sorted(original.items()):
        if _holds_layer_numbers(name, value, full_depth):
            traits.append([layer in values[name] for layer in range(depth)])
        elif _is_per_layer(name, value, full_depth) and _lists_kinds(name, value):
            traits.append(list(map(repr, values[name])))
    return [tuple(each[layer] for each in traits) for layer in range(depth)]


def kept_layers(kinds: Sequence[Hashable], keeps_positions: bool) -> list[int]:
    """The leading layers as they are, while new kinds come soon. Then one layer of each further kind."""
    firsts = {kinds.index(kind) for kind in kinds}
    leading = max((layer for layer in firsts if keeps_positions or layer < _LONGEST_PATTERN), default=0)
    kept = sorted(firsts.union(range(leading)))
    return kept if len(kept) > 1 else list(range(min(2, len(kinds))))  # a pipeline needs two


def with_layers(values: Values, kept: list[int]) -> Values:
    """The fields that count, list or name layers."""
    if not (depth := _depth_of(values)):
        return {}
    small: Values = {name: len(kept) for name in counts_named(values, DEPTH) if values[name] == depth}
    for name, value in values.items():
        if _holds_layer_numbers(name, value, depth):
            small[name] = [place for place, layer in enumerate(kept) if layer in value]
        elif _is_per_layer(name, value, depth):
            entries = [value[layer] for layer in kept]
            small[name] = "".join(entries) if isinstance(value, str) else entries
    for name in counts_named(values, _LEADING_LAYERS):
        small[name] = sum(layer < values[name] for layer in kept)
    for name in counts_named(values, _TRAILING_LAYERS):
        small[name] = sum(layer >= depth - values[name] for layer in kept)
    if "attention_types" in values and "attention_layers" in small:  # GPT-Neo's, as runs
        small["attention_types"] = [[small["attention_layers"], 1]]
    if overrides := values.get("per_layer_config"):
        places = {layer: str(place) for place, layer in enumerate(kept)}
        small["per_layer_config"] = {
            places[int(at)]: own for at, own in overrides.items() if int(at) in places
        }
    return small


def _holds_layer_numbers(name: str, value: Any, depth: int) -> bool:
    if not (_LAYER_NUMBERS.search(name) and isinstance(value, list)):
        return False
    is_in_range = all(type(each) is int and each >= 0 for each in value)
    # Flags for two layers, as in `no_rope_layers`, look like their numbers.
    return is_in_range and len(set(value)) == len(value) and not (len(value) == depth == 2)


def _is_per_layer(name: str, value: Any, depth: int) -> bool:
    is_sequence = isinstance(value, list) or (isinstance(value, str) and "pattern" in name)
    return is_sequence and len(value) == depth and not re.search(r"token|time_step|patch_size", name)


def _lists_kinds(name: str, entries: Any) -> bool:
    """Not sizes, and not a number of its own for each layer."""
    return not small_value(name) and len(set(map(repr, entries))) <= _MOST_KINDS


def _stacks(module: nn.Module, config: Any, depth: int, owner: Any = None) -> list[nn.ModuleList]:
    owner = getattr(module, "config", owner)
    if isinstance(module, nn.ModuleList) and len(module) == depth and type(owner) is type(config):
        return [module]
    return [stack for child in module.children() for stack in _stacks(child, config, depth, owner)]


def _structure(layer: nn.Module) -> frozenset[Any]:
    """All but its sizes. Experts that are modules count as one."""
    traits: set[Any] = set()
    for path, module in layer.named_modules():
        place = re.sub(r"\d+", "", path)
        traits.add((place, type(module).__name__))
        traits.update((place, name) for name, _ in module.named_parameters(recurse=False))
        for name, value in vars(module).items():
            is_a_setting = value is None or isinstance(value, bool) or name in _STRUCTURAL_COUNTS
            if is_a_setting and not name.startswith("_"):
                traits.add((place, name, value))
    return frozenset(traits)
