"""Fits the rotary settings to a narrow head and short rows. What shows there as it is stays as it is."""

import copy
import itertools

import torch
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from conformance.families.discovery.config_fields import Values, is_count

_FIELDS = ("rope_parameters", "rope_scaling")
_CONTEXT = "original_max_position_embeddings"
_LONGEST = "max_position_embeddings"
# Only the longest batch is longer, and all its rows are, so splitting a batch changes no row's table.
_SHORT_CONTEXT = 24
# In radians at that position. Rounding to float32 turns a query thousands of times less.
_VISIBLE_TURN = 0.005


def least_head_size(values: Values, size: int) -> int:
    """Scaling has three bands of frequencies, and multimodal positions three sections."""
    settings = _settings(values)
    is_plain = all(_type(each) == "default" and "mrope_section" not in each for each in settings)
    shares = [_rotated_share(values, each, size) for each in settings or [{}]]

    def suits(candidate: int) -> bool:
        rotated = [int(candidate * share) for share in shares]
        return all(each % 2 == 0 and each >= (4 if is_plain else 8) for each in rotated)

    return next(filter(suits, range(8, size, 4)), size)


def small_rotary(values: Values, size: int, small_size: int) -> Values:
    small = copy.deepcopy({name: values[name] for name in _FIELDS if values.get(name)})
    if is_count(values.get("rotary_dim")):
        small["rotary_dim"] = values["rotary_dim"] * small_size // size
    for settings in _settings(small):
        frequencies = int(small_size * _rotated_share(values, settings, size)) // 2
        for name in {"short_factor", "long_factor"} & settings.keys():
            factors = settings[name]
            settings[name] = [factors[at * len(factors) // frequencies] for at in range(frequencies)]
        if sections := settings.get("mrope_section"):
            settings["mrope_section"] = _in_proportion(sections, frequencies)
        small |= _with_scaling_in_reach(values, settings, frequencies)
        if _CONTEXT in settings and _CONTEXT in values:  # the outer one wins
            small[_CONTEXT] = settings[_CONTEXT]
    return small


def _with_scaling_in_reach(values: Values, settings: Values, frequencies: int) -> Values:
    """Changes `settings`, and returns the fields beside them that must change too."""
    kind, longest = _type(settings), values.get(_LONGEST)
    if kind == "dynamic" and longest:
        return {_LONGEST: min(longest, _SHORT_CONTEXT)}
    context = settings.get(_CONTEXT) or values.get(_CONTEXT)
    if not (context and longest) or context <= _SHORT_CONTEXT:
        return {}
    # These set in only beyond the context. The ratio of the two lengths is the factor.
    if "long_factor" in settings or settings.get("llama_4_scaling_beta"):
        settings[_CONTEXT] = _SHORT_CONTEXT
        return {_LONGEST: longest * _SHORT_CONTEXT // context}
    if kind in ("llama3", "yarn") and settings.get("factor") not in (None, 1):
        theta = settings.get("rope_theta") or values.get("rope_theta") or 10_000.0
        halved = itertools.takewhile(_SHORT_CONTEXT.__le__, (context >> times for times in itertools.count()))
        for each in halved:
            if _turn({**settings, "rope_theta": theta, _CONTEXT: each}, frequencies) >= _VISIBLE_TURN:
                settings[_CONTEXT] = each
                break
    return {}


def _turn(settings: Values, frequencies: int) -> float:
    """How far the scaling turns a query in the judge's rows, at most."""
    whole = settings | {"rope_type": _type(settings), "partial_rotary_factor": 1.0}
    config = transformers.LlamaConfig(head_dim=2 * frequencies, rope_parameters=whole)
    scaled, _ = ROPE_INIT_FUNCTIONS[_type(settings)](config)
    plain = settings["rope_theta"] ** -(torch.arange(frequencies) / frequencies)
    return float((scaled - plain).abs().max()) * _SHORT_CONTEXT


def _in_proportion(sections: list[int], total: int) -> list[int]:
    """At least one each. A tie goes to the later section, whose frequencies are slower and show less."""
    small = [1] * len(sections)
    for _ in range(total - len(sections)):
        small[max(range(len(sections)), key=lambda at: (sections[at] / small[at], at))] += 1
    return small


def _settings(values: Values) -> list[Values]:
    """One for the model, or one for each kind of layer."""
    found: list[Values] = []
    for given in (values[name] for name in _FIELDS if isinstance(values.get(name), dict)):
        found += [each for each in given.values() if isinstance(each, dict)] or [given]
    return found


def _type(settings: Values) -> str:
    return settings.get("rope_type") or settings.get("type") or "default"


def _rotated_share(values: Values, settings: Values, size: int) -> float:
    if "qk_rope_head_dim" in values:  # which is that part already
        return 1.0
    if is_count(values.get("rotary_dim")):
        return values["rotary_dim"] / size
    shares = (
        settings.get("partial_rotary_factor"),
        values.get("partial_rotary_factor"),
        values.get("rotary_pct"),
    )
    return next(filter(None, shares), 1.0)
