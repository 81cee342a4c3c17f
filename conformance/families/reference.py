"""Builds the unmodified transformers model of a subject."""

import copy
import functools
import json
import re
from typing import Any

import torch
import transformers
from torch import nn

from conformance.families.subject import Fields, Subject
from conformance.families.weights import cast_weights, randomise

_RANDOM_AT_RUN_TIME = re.compile(r"dropout|pdrop|layerdrop|jitter")


@functools.lru_cache(maxsize=1)
def reference_config(subject: Subject) -> Any:
    """Shared; don't change it."""
    if subject.checkpoint:
        values = transformers.PreTrainedConfig.get_config_dict(subject.checkpoint)[0]
        values.pop("model_type")
    else:
        values = _with_fields({}, subject.family.fields + subject.variant.fields)
    config_class = transformers.CONFIG_MAPPING[subject.family.name]
    if subject.overrides:
        _check_known(config_class(**copy.deepcopy(values)), subject.overrides)
    config = config_class(**_with_fields(values, subject.overrides))
    _turn_off_randomness(config)
    return config


def build_reference(subject: Subject) -> nn.Module:
    """A private copy, in the subject's dtype."""
    if not subject.checkpoint:
        return copy.deepcopy(_small_reference(subject))
    config = copy.deepcopy(reference_config(subject))
    return _auto_class(subject).from_pretrained(subject.checkpoint, config=config, dtype=subject.dtype)


def count_weights(subject: Subject) -> int:
    with torch.device("meta"):
        return sum(weight.numel() for weight in _from_config(subject).parameters())


@functools.lru_cache(maxsize=1)
def _small_reference(subject: Subject) -> nn.Module:
    model = _from_config(subject)
    randomise(model, subject.seed)
    return cast_weights(model, getattr(torch, subject.dtype)).eval()


def _from_config(subject: Subject) -> nn.Module:
    return _auto_class(subject).from_config(copy.deepcopy(reference_config(subject)), dtype=subject.dtype)


def _auto_class(subject: Subject) -> Any:
    if subject.family.sees_images:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def _with_fields(values: dict[str, Any], fields: Fields) -> dict[str, Any]:
    for key, text in fields:
        *parents, name = key.split(".")
        functools.reduce(lambda inner, parent: inner.setdefault(parent, {}), parents, values)[name] = (
            json.loads(text)
        )
    return values


def _check_known(config: Any, overrides: Fields) -> None:
    """A config takes any keyword, so a misspelt field would switch nothing and pass."""
    for key, _ in overrides:
        owner = config
        for name in key.split("."):
            if not isinstance(owner, transformers.PreTrainedConfig):
                break
            # Several models read head_dim although their config doesn't declare it.
            if not hasattr(owner, name) and name != "head_dim":
                raise ValueError(f"--hp-config {key}: {type(owner).__name__} has no field {name!r}")
            owner = getattr(owner, name, None)


def _turn_off_randomness(config: Any) -> None:
    for name, value in vars(config).items():
        if isinstance(value, transformers.PreTrainedConfig):
            _turn_off_randomness(value)
        elif isinstance(value, float) and _RANDOM_AT_RUN_TIME.search(name):
            setattr(config, name, 0.0)
