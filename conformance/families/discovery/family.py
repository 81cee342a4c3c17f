"""Puts a family together: a base config that works, and the proposed variants that change it."""

import contextlib
import json
import logging
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
import transformers

from conformance.families import usage
from conformance.families.discovery.config_fields import Values, nested_configs
from conformance.families.discovery.hard_variants import hard_variants
from conformance.families.discovery.images import image_inputs, small_tower, takes_pixels
from conformance.families.discovery.model_types import causal_lm_types
from conformance.families.discovery.probing import Probe, Unusable, run_forward, uses_images
from conformance.families.discovery.proposals import Proposal
from conformance.families.discovery.shrinking import shrink
from conformance.families.discovery.switches import switches
from conformance.families.reference import has_experts, reference_config
from conformance.families.subject import BASE, Family, Fields, Subject, Variant, as_fields
from conformance.findings import Skip

_ODD_LENGTHS = Variant("sequence_length", odd_lengths=True)


def discover_family(model_type: str, fields: Fields | None = None) -> Family:
    """Without `fields`, shrinks the default config. Raises `Skip` if no small reference works."""
    if model_type not in causal_lm_types():
        raise Skip(f"transformers has no causal language model of type {model_type!r}")
    with without_side_effects():
        subject, base = _base(model_type, fields)
        return replace(
            subject.family, variants=(BASE, *_variants(subject, base), *_usages(subject, base.model))
        )


def _base(model_type: str, fields: Fields | None) -> tuple[Subject, Probe]:
    subject, probe = _working_base(model_type, fields)
    if takes_pixels(probe.model) and (seeing := with_images(subject, shrinks=fields is None)):
        return seeing
    return subject, probe


def _working_base(model_type: str, fields: Fields | None) -> tuple[Subject, Probe]:
    # A model can fail in any way on a config that its authors never tried.
    try:
        candidates = [fields] if fields is not None else _shrunk(model_type)
    except Exception as error:
        raise Skip(f"{model_type} has no default config to shrink: {describe(error)}") from error
    errors = []
    for candidate in candidates:
        try:
            return working_probe(Subject(Family(model_type, candidate)))
        except Exception as error:
            errors.append(error)
    raise Skip(f"no small config of {model_type} works: {describe(errors[-1])}") from errors[-1]


def working_probe(subject: Subject) -> tuple[Subject, Probe]:
    """In float32 if need be: eager attention gives NaN on left padding in float64."""
    try:
        probe = run_forward(subject)
        probe.require_backward_and_generation()
    except Exception:
        if subject.dtype == "float32":
            raise
        return working_probe(replace(subject, dtype="float32"))
    return subject, probe


def run_conditions(subject: Subject, model: Any) -> list[Variant]:
    """Those that leave the config as it is."""
    return [*_odd_lengths(subject), *_usages(subject, model)]


def with_images(subject: Subject, shrinks: bool) -> tuple[Subject, Probe] | None:
    """None if no batch with images works. The judge then lists the tower's weights as unreached."""
    family = subject.family
    try:
        if shrinks:
            tower = as_fields(small_tower(transformers.CONFIG_MAPPING[family.name]()))
            family = replace(family, fields=tuple(dict(family.fields + tower).items()))
        model = run_forward(replace(subject, family=family)).model
    except Exception:
        return None
    for images in image_inputs(model):
        seeing = replace(subject, family=replace(family, images=images))
        with contextlib.suppress(Exception):  # a wrong guess can fail in any way
            if uses_images(seeing, model):
                probe = run_forward(seeing)
                probe.require_backward_and_generation()
                return seeing, probe
    return None


def _shrunk(model_type: str) -> list[Fields]:
    default = transformers.CONFIG_MAPPING[model_type]()
    return [as_fields(shrink(default, keep_text_tokens)) for keep_text_tokens in (False, True)]


def _odd_lengths(subject: Subject) -> Iterator[Variant]:
    if _changes_and_works(replace(subject, variant=_ODD_LENGTHS), None):
        yield _ODD_LENGTHS


def _variants(subject: Subject, base: Probe) -> Iterator[Variant]:
    yield from _odd_lengths(subject)
    config = reference_config(subject)
    decoder = config.get_text_config()
    prefix = next((f"{name}." for name, nested in nested_configs(config).items() if nested is decoder), "")
    values = {
        key.removeprefix(prefix): json.loads(text)
        for key, text in subject.family.fields
        if key.startswith(prefix)
    }
    found: dict[str, Variant] = {}
    for proposal in (*hard_variants(decoder), *switches(decoder, values)):
        if proposal.name not in found and (variant := _first_sound(subject, base, proposal, prefix)):
            found[proposal.name] = variant
    yield from found.values()


def _usages(subject: Subject, model: Any) -> Iterator[Variant]:
    yield from (usage.FROZEN, usage.FLOAT32)
    if model.supports_gradient_checkpointing:
        yield usage.CHECKPOINTED
    doubtful = [usage.LOADED, *(usage.OF_EXPERTS if has_experts(subject) else ())]
    if model.config._attn_implementation != "eager":
        doubtful.append(usage.EAGER_ATTENTION)
    narrow = replace(subject, dtype="float32")
    yield from (each for each in doubtful if _changes_and_works(replace(narrow, variant=each), None))


def _first_sound(subject: Subject, base: Probe, proposal: Proposal, prefix: str) -> Variant | None:
    for attempt in proposal.attempts:
        variant = Variant(proposal.name, _placed(attempt, prefix), about_sizes=proposal.about_sizes)
        if _changes_and_works(replace(subject, variant=variant), base):
            return variant
    return None


def _placed(values: Values, prefix: str) -> Fields:
    # Some models read the tying from the outer config.
    outer = {key: value for key, value in values.items() if key == "tie_word_embeddings"}
    return as_fields(outer | {prefix + key: value for key, value in values.items()})


def _changes_and_works(subject: Subject, base: Probe | None) -> bool:
    try:
        probe = run_forward(subject)
        if base and not probe.differs_from(base):
            return False
        probe.require_backward_and_generation()
    except Exception:
        return False
    return True


def describe(error: Exception) -> str:
    message = " ".join(str(error).split())[:300]
    return message if isinstance(error, Unusable) else f"{type(error).__name__}: {message}"


@contextlib.contextmanager
def without_side_effects() -> Iterator[None]:
    """The result must not depend on the caller's grad mode or warning filters either."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]), torch.enable_grad():
            torch.manual_seed(0)
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)
