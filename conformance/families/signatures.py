"""How a subject's model is called, as its config and its `forward` tell."""

import functools
import inspect
from typing import Any

import transformers

from conformance.families.classes import class_names
from conformance.families.heads import Head
from conformance.families.reference import reference_config
from conformance.families.subject import Subject

_USUAL_INPUTS = ("input_ids", "pixel_values", "input_values")


def is_encoder_decoder(subject: Subject) -> bool:
    """The causal head of such a type is its decoder alone, though the config doesn't say so."""
    head = subject.family.head
    if head is Head.CAUSAL_LM or not head.generates:
        return False
    return takes(subject, "decoder_input_ids") and reference_config(subject).is_encoder_decoder


def is_decoder_only(subject: Subject) -> bool:
    """Then the model shifts its labels, and continues its own input."""
    return subject.family.head.generates and not is_encoder_decoder(subject)


def main_input(subject: Subject) -> str:
    name = _model_class(subject).main_input_name
    if name == "inputs":  # of any kind, so the model takes it by the usual name too
        return next((usual for usual in _USUAL_INPUTS if takes(subject, usual)), name)
    return name


def takes(subject: Subject, argument: str, method: str = "forward") -> bool:
    return argument in _parameters(getattr(_model_class(subject), method))


def class_count(subject: Subject) -> int:
    """The width of the logits."""
    config = reference_config(subject)
    classifies = subject.family.head is Head.IMAGE_CLASSIFICATION
    return config.num_labels if classifies else config.get_text_config().vocab_size


def _model_class(subject: Subject) -> Any:
    return getattr(transformers, class_names(subject.family.head)[subject.family.model_type])


@functools.cache
def _parameters(function: Any) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)
