"""Puts the small config together, from the rules for each of its parts."""

import contextlib
import copy
import re
from collections.abc import Iterator
from typing import Any

import transformers
from torch import nn

from conformance.families.discovery.config_fields import Values, is_count, nested_configs
from conformance.families.discovery.sizes import MLP_WIDTH
from conformance.families.shrinking.counts import divided_alike, first_count
from conformance.families.shrinking.experts import few_experts
from conformance.families.shrinking.heads import hidden_size_field, small_heads
from conformance.families.shrinking.layers import kept_layers, layer_kinds, with_layers
from conformance.families.shrinking.outline import config_from, outline_of, values_of
from conformance.families.shrinking.tokens import moved_tokens, token_mapping
from conformance.families.shrinking.widths import VOCABULARY, small_widths
from conformance.families.subject import Subject

# These say nothing of the model's structure.
BOOKKEEPING = re.compile(r"_name_or_path|transformers_version|architectures|dtype|id2label|label2id")
_NAMES_A_WIDTH = re.compile(r"(size|dim|dims|width|channels)$")
_NAMES_A_LENGTH = re.compile(r"position|len|ctx|context")
_LENGTH, _OTHER_WIDTH = 128, 48


def small_values(subject: Subject, config: Any, model: nn.Module, keeps_positions: bool) -> Values:
    """`model` is the outline of `config`. With `keeps_positions`, no layer before a kept one is left out."""
    decoder = config.get_text_config()
    full = values_of(decoder)
    small = full | small_widths(full, is_tower=False) | small_heads(full, is_tower=False)
    hidden, vocabulary = hidden_size_field(full), first_count(full, "vocab_size", VOCABULARY)
    tokens = token_mapping(values_of(config), small[vocabulary]) if vocabulary else {}
    hidden_sizes = {full[hidden]: small[hidden]} if hidden else {}

    def shrink(part: Any) -> Values:
        original = _with_implied_sections(_structural(values_of(part)), part, model)
        kept = kept_layers(layer_kinds(model, part, original), keeps_positions)
        is_tower = part is not config and part is not decoder and "patch_size" in original
        values = _with_small_sizes(original | with_layers(original, kept), is_tower, hidden_sizes)
        values |= moved_tokens(original, tokens)
        values |= {name: shrink(nested) for name, nested in nested_configs(part).items()}
        return _without_derived(type(part), original, values)

    values = shrink(config)
    values.pop("model_type", None)
    return _with_small_leftovers(subject, values, values_of(config))


def _structural(values: Values) -> Values:
    usual = values_of(transformers.PreTrainedConfig())
    return {
        name: value
        for name, value in values.items()
        if not BOOKKEEPING.fullmatch(name) and (name not in usual or usual[name] != value)
    }


def _with_implied_sections(values: Values, config: Any, model: nn.Module) -> Values:
    """A rotary module has sections of its own for a config without them, which fit only the full head."""
    for module in model.modules():
        sections = getattr(module, "mrope_section", None)
        is_its_own = type(getattr(module, "config", None)) is type(config)
        if isinstance(sections, list) and is_its_own and "rope_type" in (values.get("rope_parameters") or ()):
            values["rope_parameters"].setdefault("mrope_section", sections)
    return values


def _with_small_sizes(values: Values, is_tower: bool, hidden_sizes: dict[int, int]) -> Values:
    widths, heads = small_widths(values, is_tower), small_heads(values, is_tower)
    if hidden := hidden_size_field(values):
        hidden_sizes = {values[hidden]: heads[hidden]} | hidden_sizes
    # Such as a tower's output, which must go on fitting the decoder.
    as_wide_as_hidden = {
        name: hidden_sizes[value]
        for name, value in values.items()
        if is_count(value) and value in hidden_sizes and _NAMES_A_WIDTH.search(name)
        if not re.search(r"intermediate|ffn|vocab|window|chunk", name)
    }
    small = values | widths | as_wide_as_hidden | heads | few_experts(values)
    if overrides := values.get("per_layer_config"):
        small["per_layer_config"] = {at: _of_one_layer(own, values, small) for at, own in overrides.items()}
    return small


def _of_one_layer(own: Values, values: Values, small: Values) -> Values:
    """A layer's own sizes shrink as the model's do."""
    return own | {
        name: max(1, value * small[name] // values[name])
        for name, value in own.items()
        if is_count(value) and is_count(values.get(name))
    }


def _without_derived(config_class: Any, original: Values, small: Values) -> Values:
    """What the config works out by itself then follows the small sizes, and the user's `--hp-config`."""

    def derived(values: Values, name: str) -> Any:
        others = {key: value for key, value in values.items() if key not in (name, "model_type")}
        with contextlib.suppress(Exception):  # a config's checks can raise anything
            return values_of(config_class(**copy.deepcopy(others))).get(name)
        return None

    small = dict(small)
    for name, value in original.items():
        if (is_count(value) or isinstance(value, list)) and derived(original, name) == value:
            anew = derived(small, name)
            # A list has its layers picked, and an MLP of four hidden sizes would be most of the model.
            is_chosen = isinstance(value, list) or re.fullmatch(MLP_WIDTH, name)
            if anew not in (None, value) and (anew == small[name] or not is_chosen):
                del small[name]
    return small


def _with_small_leftovers(subject: Subject, values: Values, original: Values) -> Values:
    """A large number that no rule knows is a size if the model gets smaller with it."""
    elements = _elements(subject, values)
    for owner, name in list(_unchanged_counts(values, original)):
        large = owner[name]
        owner[name] = (
            min(large, _LENGTH) if _NAMES_A_LENGTH.search(name) else divided_alike(large, _OTHER_WIDTH)
        )
        with contextlib.suppress(Exception):
            if (fewer := _elements(subject, values)) < elements:
                elements = fewer
                continue
        owner[name] = large
    return values


def _unchanged_counts(values: Values, original: Values) -> Iterator[tuple[Values, str]]:
    for name, value in values.items():
        if isinstance(value, dict) and not name.startswith("rope_"):
            yield from _unchanged_counts(value, original.get(name) or {})
        elif is_count(value) and value >= _LENGTH and value == original.get(name):
            yield values, name


def _elements(subject: Subject, values: Values) -> int:
    model = outline_of(subject, config_from(subject, values))
    return sum(tensor.numel() for tensor in (*model.parameters(), *model.buffers()))
