"""From the fields of a config.json to a family whose small model is known to work."""

import contextlib
import json
import re
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import transformers
from torch import nn

from conformance.families.classes import config_class_of
from conformance.families.discovery.config_fields import Values, nested_configs
from conformance.families.discovery.family import (
    describe,
    run_conditions,
    with_images,
    without_side_effects,
    working_probe,
)
from conformance.families.discovery.images import takes_pixels
from conformance.families.discovery.model_types import discoverable_families
from conformance.families.discovery.probing import Probe, Unusable, uses_images
from conformance.families.reference import has_experts, reference_config
from conformance.families.shrinking.config import BOOKKEEPING, small_values
from conformance.families.shrinking.layers import layer_kinds
from conformance.families.shrinking.outline import config_from, outline_of, parameter_count, values_of
from conformance.families.size import flattened
from conformance.families.subject import BASE, Family, Fields, Shrinkage, Subject, as_fields

# The judge chooses the implementations, and one may name a kernel to download.
_LEFT_OUT = re.compile(r"auto_map|quantization_config|_?(attn|experts)_implementation\w*")


def shrunk_family(family: Family, stored: Values, overrides: Fields) -> Family:
    """`family` has the type's name, code and meshes. Raises `Unusable` with the reason."""
    with without_side_effects():
        subject = Subject(family)
        with _failing_as("its custom code can't be loaded" if family.code else "its type can't be loaded"):
            config_class_of(family)
        with _failing_as("transformers rejects the config"):
            config = _loaded(family, stored)
        # transformers takes some files for another type than they say.
        if not family.code and config.model_type != family.model_type:
            head = discoverable_families().get(config.model_type, family).head
            subject = Subject(replace(family, name=config.model_type, head=head))
        with _failing_as("its model can't be built, even at full size"):
            model = outline_of(subject, config)
        with _failing_as("the small model doesn't work (--hp-config can set its fields)"):
            values, lost = _best_values(subject, config, model)
            subject = Subject(replace(subject.family, fields=as_fields(values)))
            subject, probe, unjudged = _tried(subject, overrides)
        small = config_from(subject, values)
        dropped = [key for key, _ in flattened(stored) if "quantization_config." in key]
        notes = ["quantization_config is dropped: the weights are judged unquantised"] if dropped else []
        shrinkage = Shrinkage(
            tuple(_changes(values_of(config), values_of(small))),
            parameter_count(model),
            parameter_count(outline_of(subject, small)),
            (*notes, *lost, *unjudged),
            small.to_json_string(use_diff=False),
        )
        variants = (BASE, *run_conditions(subject, probe.model))
        return replace(
            subject.family, variants=variants, shrinkage=shrinkage, has_experts=has_experts(subject)
        )


@contextlib.contextmanager
def _failing_as(problem: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a config, or a user's code, can fail in any way
        raise Unusable(f"{problem}: {describe(error)}") from error


def _loaded(family: Family, stored: Values) -> Any:
    """Through a file, since only then does transformers convert all that older versions wrote."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(_without_left_out(stored)))
        if family.code:
            return config_class_of(family).from_pretrained(folder)
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


def _without_left_out(values: Values) -> Values:
    return {
        name: _without_left_out(value) if isinstance(value, dict) else value
        for name, value in values.items()
        if not _LEFT_OUT.fullmatch(name)
    }


def _best_values(subject: Subject, config: Any, model: nn.Module) -> tuple[Values, list[str]]:
    """And what they lose. A kind of layer may follow from a layer's number, which must then stay."""

    def attempt(keeps_positions: bool) -> tuple[Values, list[str]]:
        values = small_values(subject, config, model, keeps_positions)
        small = config_from(subject, values)
        return values, list(_lost_layers(config, model, small, outline_of(subject, small)))

    attempts = []
    with contextlib.suppress(Exception):
        attempts.append(attempt(keeps_positions=False))
    if not attempts or attempts[0][1]:
        attempts.append(attempt(keeps_positions=True))
    return min(attempts, key=lambda each: len(each[1]))


def _lost_layers(config: Any, model: nn.Module, small: Any, small_model: nn.Module) -> Iterator[str]:
    kinds = layer_kinds(model, config, values_of(config))
    kept = layer_kinds(small_model, small, values_of(config))
    for layer in sorted({kinds.index(kind) for kind in kinds if kind not in kept}):
        yield f"no small layer is built quite like layer {layer} of {config.model_type}"
    for name, nested in nested_configs(config).items():
        yield from _lost_layers(nested, model, getattr(small, name), small_model)


def _tried(subject: Subject, overrides: Fields) -> tuple[Subject, Probe, list[str]]:
    """With notes on what can't be judged. The user's fields may mend a small model that fails."""
    notes = []
    try:
        subject, probe = working_probe(replace(subject, family=replace(subject.family, generates=False)))
    except Exception:
        if not overrides:
            raise
        mended = replace(subject, overrides=overrides, family=replace(subject.family, generates=False))
        subject, probe = working_probe(mended)
    try:
        subject, probe = working_probe(replace(subject, family=replace(subject.family, generates=True)))
    except Exception as error:
        notes.append(f"generation and sampling are not judged, since generate fails: {describe(error)}")
    if subject.packs_patches:
        if not uses_images(subject, probe.model):
            raise Unusable("its images don't reach the logits")
    elif takes_pixels(probe.model) and (seeing := with_images(subject, shrinks=False)):
        subject, probe = seeing
    elif subject.family.head.generates and getattr(reference_config(subject), "vision_config", None):
        notes.append("the vision tower is not judged, since no batch with images was found for it")
    return subject, probe, notes


def _changes(original: Values, small: Values) -> Iterator[tuple[str, str, str]]:
    before, after = dict(flattened(original)), dict(flattened(small))
    for key in sorted(before.keys() | after.keys()):
        is_bookkeeping = any(map(BOOKKEEPING.fullmatch, key.split(".")))
        if before.get(key) != after.get(key) and not is_bookkeeping:
            yield key, json.dumps(before.get(key)), json.dumps(after.get(key))
