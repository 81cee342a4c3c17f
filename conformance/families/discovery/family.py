"""Puts a family together: a base config that works, and the proposed variants that change it."""

import contextlib
import itertools
import json
import logging
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
import transformers

from conformance.families import usage
from conformance.families.discovery import other_heads
from conformance.families.discovery.config_fields import Values, nested_configs
from conformance.families.discovery.hard_variants import hard_variants
from conformance.families.discovery.images import image_inputs, small_tower, takes_pixels
from conformance.families.discovery.model_types import discoverable_families
from conformance.families.discovery.probing import Probe, Unsuited, Unusable, run_forward, uses_images
from conformance.families.discovery.proposals import Proposal
from conformance.families.discovery.repairs import repaired
from conformance.families.discovery.shrinking import shrink
from conformance.families.discovery.switches import switches
from conformance.families.discovery.tower_repairs import tower_repairs
from conformance.families.heads import Head
from conformance.families.reference import has_experts, reference_config
from conformance.families.signatures import is_decoder_only, is_encoder_decoder
from conformance.families.subject import BASE, Family, Fields, Subject, Variant, as_fields
from conformance.findings import Skip

_ODD_LENGTHS = Variant("sequence_length", odd_lengths=True)
# A classifier's batches have no length but that.
_ODD_ROWS = Variant("batch_size", odd_lengths=True)


def discover_family(name: str, fields: Fields | None = None) -> Family:
    """Of `TYPE` or `TYPE.HEAD`. Without `fields`, shrinks the default config. Raises `Skip` if none works."""
    if name not in discoverable_families():
        raise Skip(f"transformers has no model {name!r} with a head that the judge knows")
    with without_side_effects():
        subject, base = _base(name, fields)
        return replace(
            subject.family, variants=(BASE, *_variants(subject, base), *_usages(subject, base.model))
        )


def _base(name: str, fields: Fields | None) -> tuple[Subject, Probe]:
    named = discoverable_families()[name]
    subject, probe = _working_base(Family(named.name, head=named.head), fields)
    shrinks = fields is None and named.head is not Head.IMAGE_TEXT  # whose tower is small already
    if not takes_pixels(probe.model):
        return subject, probe
    seeing = with_images(subject, shrinks)
    if not seeing and fields is None and not shrinks and (repairs := tower_repairs(probe.model.config)):
        mended = tuple(dict(subject.family.fields + as_fields(repairs)).items())
        seeing = with_images(replace(subject, family=replace(subject.family, fields=mended)), False)
    return seeing or (subject, probe)


def _working_base(blank: Family, fields: Fields | None) -> tuple[Subject, Probe]:
    # A model can fail in any way on a config that its authors never tried.
    try:
        candidates = [fields] if fields is not None else _shrunk(blank)
    except Exception as error:
        raise Skip(f"{blank.name} has no default config to shrink: {describe(error)}") from error
    errors = []
    for candidate in itertools.chain(candidates, _repaired(blank) if fields is None else ()):
        try:
            return working_probe(Subject(replace(blank, fields=candidate)))
        except ImportError as error:  # no other config would help
            raise Skip(f"{blank.name} needs a package that is not installed: {describe(error)}") from error
        except Unsuited as error:
            raise Skip(f"{blank.name} can't be judged: {error}") from error
        except Exception as error:
            errors.append(error)
    # Of the repairs, the first ones are meant to work, and the later ones are guesses.
    reason = errors[: 2 * len(candidates)][-1]
    raise Skip(f"no small config of {blank.name} works: {describe(reason)}") from reason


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
    if not is_decoder_only(subject):  # the layouts put images among a decoder's tokens
        return None
    try:
        if shrinks:
            tower = as_fields(small_tower(transformers.CONFIG_MAPPING[family.model_type]()))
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


def _shrunk(blank: Family) -> list[Fields]:
    default = transformers.CONFIG_MAPPING[blank.model_type]()
    if blank.head is not Head.CAUSAL_LM:
        return [as_fields(values) for values in other_heads.candidates(default, blank.head)]
    return [as_fields(shrink(default, keep_text_tokens)) for keep_text_tokens in (False, True)]


def _repaired(blank: Family) -> Iterator[Fields]:
    if blank.head is not Head.CAUSAL_LM:
        default = transformers.CONFIG_MAPPING[blank.model_type]()
        yield from map(as_fields, repaired(default, list(other_heads.candidates(default, blank.head))))


def _odd_lengths(subject: Subject) -> Iterator[Variant]:
    odd = _ODD_ROWS if subject.family.head is Head.IMAGE_CLASSIFICATION else _ODD_LENGTHS
    if _changes_and_works(replace(subject, variant=odd), None):
        yield odd


def _variants(subject: Subject, base: Probe) -> Iterator[Variant]:
    yield from _odd_lengths(subject)
    config = reference_config(subject)
    classifies = subject.family.head is Head.IMAGE_CLASSIFICATION
    decoder = getattr(config, "vision_config", config) if classifies else config.get_text_config()
    prefix = next((f"{name}." for name, nested in nested_configs(config).items() if nested is decoder), "")
    values = {
        key.removeprefix(prefix): json.loads(text)
        for key, text in subject.family.fields
        if key.startswith(prefix)
    }
    found: dict[str, Variant] = {}
    if classifies:
        yield Variant("num_labels", as_fields({"num_labels": other_heads.CLASSES - 1}), about_sizes=True)
    for proposal in (*hard_variants(decoder, is_encoder_decoder(subject)), *switches(decoder, values)):
        if proposal.name not in found and (variant := _first_sound(subject, base, proposal, prefix)):
            found[proposal.name] = variant
    yield from found.values()


def _usages(subject: Subject, model: Any) -> Iterator[Variant]:
    # Freezing asks for the embeddings, which not every classifier has.
    if subject.family.head.generates or _changes_and_works(replace(subject, variant=usage.FROZEN), None):
        yield usage.FROZEN
    yield usage.FLOAT32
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
