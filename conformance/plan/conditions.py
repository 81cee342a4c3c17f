"""A condition is one thing that makes a test hard, such as a bias or an odd vocabulary.

Each is a variant of its family. This merges them into a few models, and finds a model by its name.
"""

import functools
import json
import re
from collections.abc import Collection, Iterable, Sequence

from conformance.families.features import UNEVEN_SPLITS
from conformance.families.subject import Family, Variant
from conformance.families.usage import BATCHED_EXPERTS, CHECKPOINTED, LOADED
from conformance.plan.meshes import Mesh
from conformance.text import find_name

SWITCHES, SIZES, DEEP, USAGE = "switches", "sizes", "deep", "usage"
_WITHOUT = "_without_"
# What can trouble each axis, by the condition's name. Every condition can trouble tp.
_TROUBLES = {
    "pp": r"tie_word_embeddings|mlp_only_layers|sequence_length",
    "dp": r"sequence_length|batch_size",
    "fsdp": r"vocab_size|num_labels|intermediate_size|tie_word_embeddings",
    "cp": r"sequence_length|window|bidirectional|rope|softcap|^num_key_value_heads$",
    "sp": r"sequence_length|bias",
    "ep": r"experts|moe_|norm_topk_prob|mlp_only_layers",
    "encoder_cp": r"spatial_merge_size",
}
# Two ranks get one of these heads each, like any even split. Four must share them.
_TWO_KEY_HEADS = "num_key_value_heads_2"


def troubles(condition: Variant, axis: str, mesh: Mesh) -> bool:
    if condition.only_under_pp:
        return axis == "pp"
    if condition.about_usage:
        return condition != BATCHED_EXPERTS or axis in ("tp", "ep")
    if axis == "tp":
        return condition.name != _TWO_KEY_HEADS or mesh.size("tp") > 2
    return re.search(_TROUBLES[axis], condition.name) is not None


def splits_unevenly(condition: Variant, mesh: Mesh) -> bool:
    """Whether it has a size that an axis of the mesh cuts, and doesn't divide. FSDP pads its shards."""
    if condition.odd_lengths:
        return mesh.size("cp", "tp") > 1
    sizes = {key: size for key, text in condition.fields if type(size := json.loads(text)) is int}
    if condition.only_under_pp:
        return any(size % mesh.size("pp") for size in sizes.values())
    return condition.about_sizes and any(
        size % (dict(mesh.options).get("ep", 1) if key.endswith("_experts") else mesh.size("tp"))
        for key, size in sizes.items()
        if "per_tok" not in key
    )


def declined_in(family: Family, variant: Variant, mesh: Mesh, declines: Collection[str]) -> list[Variant]:
    """Those of its conditions that a port declines on this mesh."""
    return [
        each
        for each in conditions_of(family, variant)
        if each.name in declines or (UNEVEN_SPLITS in declines and splits_unevenly(each, mesh))
    ]


def conditions_of(family: Family, variant: Variant) -> list[Variant]:
    """None for `base`."""
    return [each for each in family.variants[1:] if each.name in variant.conditions]


def merged(family: Family, conditions: Iterable[Variant], name: str | None = None) -> Variant:
    """By default it is named by its conditions, joined with `+`. One condition keeps its own name."""
    wanted = set(conditions)
    parts = [each for each in family.variants if each in wanted]
    if len(parts) < 2:
        return parts[0] if parts else family.variants[0]
    return Variant(
        name or "+".join(each.name for each in parts),
        tuple(dict(field for each in parts for field in each.fields).items()),
        odd_lengths=any(each.odd_lengths for each in parts),
        about_sizes=any(each.about_sizes for each in parts),
        only_under_pp=any(each.only_under_pp for each in parts),
        sees_images=any(each.sees_images for each in parts),
        merges=tuple(each.name for each in parts),
        about_usage=any(each.about_usage for each in parts),
    )


def without(family: Family, variant: Variant, left_out: Collection[Variant]) -> Variant:
    """A model with a short name keeps that: `sizes1_without_vocab_size`."""
    rest = [each for each in conditions_of(family, variant) if each not in left_out]
    whole = named_models(family).get(variant.name.partition(_WITHOUT)[0])
    if whole is None:
        return merged(family, rest)
    gone = "+".join(each.name for each in conditions_of(family, whole) if each not in rest)
    return merged(family, rest, f"{whole.name}{_WITHOUT}{gone}")


@functools.cache
def named_models(family: Family) -> dict[str, Variant]:
    """The fewest that hold every condition. A user's variants are whole models, and are not merged.

    `switches` has ordinary sizes, since a port may leave a block whole whose sizes it can't divide.
    Head counts exclude one another, so they set the number of `sizes` models.
    """
    conditions = [] if family.reference_builder else shape_conditions(family)
    # One that gives a text model a tower makes it another model.
    usual = [each for each in conditions if not each.only_under_pp and each.sees_images <= family.sees_images]
    sizes = [each for each in usual if each.about_sizes or each.odd_lengths or each.sees_images]
    switches = [each for each in usual if each not in sizes]
    added = [each for each in switches if not _turns_something_off(each)]

    models = {
        f"{SWITCHES}{number if number > 1 else ''}": own for number, own in enumerate(_packed(switches), 1)
    }
    sizes.sort(key=lambda each: (each.name == _TWO_KEY_HEADS, len(each.fields)))
    for number, own in enumerate(_packed(sizes), 1):
        is_for_tp4 = any(each.name == _TWO_KEY_HEADS for each in own)
        if number == 1 or is_for_tp4:  # the first is for the other axes
            others = [*sizes, *added]
        else:  # half of the switches in turn, so that each is also off beside awkward sizes
            others = [each for at, each in enumerate(switches) if at % 2 == number % 2 or "bias" in each.name]
        models[f"{SIZES}{number}"] = _filled(own, others)
    if deep := [each for each in conditions if each.only_under_pp]:
        models[DEEP] = _filled(deep, models.get(f"{SIZES}1", []))
    models[USAGE] = _filled([], (each for each in family.variants if each.about_usage))
    # With no frozen weight, which could hide a fault in that weight's gradient.
    models[f"{USAGE}2"] = [
        each for each in family.variants if each in (LOADED, CHECKPOINTED, BATCHED_EXPERTS)
    ]
    return {name: merged(family, own, name) for name, own in models.items() if len(own) > 1}


def shape_conditions(family: Family) -> list[Variant]:
    return [each for each in family.variants[1:] if not each.about_usage]


def usage_models(family: Family) -> list[Variant]:
    return [model for name, model in named_models(family).items() if name.startswith(USAGE)]


def find_variant(family: Family, typed: str) -> Variant | None:
    """A single variant, a named model, that without some conditions, or conditions joined with `+`."""
    known = {each.name: each for each in family.variants} | named_models(family)
    if name := find_name(typed, known):
        return known[name]
    whole, has_gaps, rest = typed.rpartition(_WITHOUT)
    if family.reference_builder or (parts := _split(family, rest.split("+"))) is None:
        return None
    if not has_gaps:
        return merged(family, parts) if _filled([], parts) == parts else None
    model = named_models(family).get(whole)
    return (
        without(family, model, parts) if model and all(each.name in model.merges for each in parts) else None
    )


def _split(family: Family, words: Sequence[str]) -> list[Variant] | None:
    """Some conditions have a `+` in their own names, so the longest name that fits comes first."""
    if not words:
        return []
    by_name = {each.name: each for each in family.variants[1:]}
    for length in range(len(words), 0, -1):
        name = find_name("+".join(words[:length]), by_name)
        if name and (rest := _split(family, words[length:])) is not None:
            return [by_name[name], *rest]
    return None


def _packed(conditions: Sequence[Variant]) -> list[list[Variant]]:
    first = _filled([], conditions)
    return [first, *_packed([each for each in conditions if each not in first])] if first else []


def _filled(model: Sequence[Variant], candidates: Iterable[Variant]) -> list[Variant]:
    """With each candidate in turn, unless it gives a field another value."""
    parts, values = list(model), dict(field for each in model for field in each.fields)
    for each in candidates:
        if each not in parts and all(values.get(key, value) == value for key, value in each.fields):
            parts.append(each)
            values |= dict(each.fields)
    return parts


def _turns_something_off(switch: Variant) -> bool:
    """Such as the window that `base` has. The model for the other axes must keep it."""
    return "bidirectional" in switch.name or not any(json.loads(value) for _, value in switch.fields)
