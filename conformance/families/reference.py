"""Builds the unmodified transformers model of a subject."""

import copy
import difflib
import functools
import inspect
import json
import re
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers import modeling_rope_utils

from conformance.families import usage
from conformance.families.classes import config_class_of, model_from_checkpoint, model_from_config
from conformance.families.copying import Copier
from conformance.families.features import AUXILIARY_LOSS
from conformance.families.subject import SUBJECTS_CACHED, Fields, Subject
from conformance.families.weights import cast_weights, freeze_some, randomise
from conformance.importing import load_object

_RANDOM_AT_RUN_TIME = re.compile(r"dropout|pdrop|layerdrop|jitter")
_DROPOUT_FIELD = re.compile(r"dropout|pdrop")
_DROPOUT_RATE = 0.25
_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)
_EXPERT_COUNT = re.compile(r"(^n|num)_(\w+_)?experts$")
# The default experts raise in float64.
_EXPERTS = {"experts_implementation": "eager"}
_IMPLEMENTATIONS = ("attn_implementation", "experts_implementation")


@functools.lru_cache(SUBJECTS_CACHED)
def reference_config(subject: Subject) -> Any:
    """Shared; don't change it."""
    if subject.family.reference_builder:
        return _small_reference(subject).config
    if subject.checkpoint:
        values = transformers.PreTrainedConfig.get_config_dict(subject.checkpoint)[0]
        values.pop("model_type")
        values.pop("auto_map", None)  # a folder that a port saves must not name code that it lacks
    else:
        tower = subject.family.tower if subject.packs_patches else ()
        own = tuple(field for field in subject.variant.fields if field[0] not in _IMPLEMENTATIONS)
        values = _with_fields({}, subject.family.fields + tower + own)
        if tower:
            values["vision_config"]["out_hidden_size"] = values["text_config"]["hidden_size"]
    config_class = config_class_of(subject.family)
    if subject.overrides:
        _check_known(config_class(**copy.deepcopy(values)), subject.overrides)
    config = config_class(**_with_fields(values, subject.overrides))
    _set_randomness(config, _dropout_rate(subject))
    return config


def build_reference(subject: Subject) -> nn.Module:
    """A private copy, in the subject's dtype."""
    if subject.family.reference_builder:  # which need not pickle
        return copy.deepcopy(_small_reference(subject))
    if not subject.checkpoint:
        return _copier(subject).copy()
    config = copy.deepcopy(reference_config(subject))
    model, loaded = model_from_checkpoint(
        subject, config, dtype=subject.dtype, output_loading_info=True, **_EXPERTS
    )
    if missing := sorted(loaded["missing_keys"]):  # which would be drawn anew for each copy
        raise ValueError(f"it lacks weights of {type(model).__name__}, such as {missing[0]}")
    return model


@functools.lru_cache(maxsize=1)
def count_weights(subject: Subject) -> int:
    """With buffers, which may be tables as long as the longest sequence."""
    if subject.family.reference_builder:  # a user's code need not run on the meta device
        model = _small_reference(subject)
    else:
        with torch.device("meta"):
            model = _from_config(subject)
    return sum(weight.numel() for weight in (*model.parameters(), *model.buffers()))


@functools.lru_cache(SUBJECTS_CACHED)
def has_experts(subject: Subject) -> bool:
    fields = reference_config(subject).get_text_config().to_dict()
    return any(
        _EXPERT_COUNT.search(name) and isinstance(count, int) and count > 1 for name, count in fields.items()
    )


def auxiliary_loss_options(subject: Subject) -> dict[str, bool]:
    """What turns the routers' load-balancing loss on."""
    has_it = has_experts(subject) and hasattr(
        reference_config(subject).get_text_config(), "router_aux_loss_coef"
    )
    return {"output_router_logits": True} if has_it and AUXILIARY_LOSS not in subject.declined else {}


@functools.lru_cache(SUBJECTS_CACHED)
def _small_reference(subject: Subject) -> nn.Module:
    if builder := subject.family.reference_builder:
        with torch.random.fork_rng():
            torch.manual_seed(subject.seed)  # for state that isn't a weight
            model = load_object(builder)(**_with_fields({}, subject.variant.fields + subject.overrides))
        for module in model.modules():
            if isinstance(module, _DROPOUTS):
                module.p = _dropout_rate(subject)
            elif isinstance(module, nn.MultiheadAttention):
                module.dropout = _dropout_rate(subject)
    else:
        model = _from_config(subject)
        if subject.has(usage.LOADED):
            model = _loaded(model, subject)
        if subject.has(usage.FROZEN):
            freeze_some(model)
    randomise(model, subject.seed)
    return cast_weights(model, getattr(torch, subject.dtype)).eval()


@functools.lru_cache(SUBJECTS_CACHED)
def _copier(subject: Subject) -> Copier:
    return Copier(_small_reference(subject))


def _from_config(subject: Subject) -> nn.Module:
    config = copy.deepcopy(reference_config(subject))
    return model_from_config(subject, config, **_loading_options(subject))


def _loaded(model: Any, subject: Subject) -> nn.Module:
    """Unlike one from a config, such a model applies transformers' kernels anew at each switch of mode."""
    transformers.logging.disable_progress_bar()
    return type(model).from_pretrained(
        None, config=model.config, state_dict=model.state_dict(), **_loading_options(subject)
    )


def _loading_options(subject: Subject) -> dict[str, str]:
    chosen = {key: json.loads(text) for key, text in subject.variant.fields if key in _IMPLEMENTATIONS}
    return {"dtype": subject.dtype, **_EXPERTS, **chosen}


def _dropout_rate(subject: Subject) -> float:
    return _DROPOUT_RATE if subject.has_dropout else 0.0


def _with_fields(values: dict[str, Any], fields: Fields) -> dict[str, Any]:
    for key, text in fields:
        *parents, name = key.split(".")
        functools.reduce(lambda inner, parent: inner.setdefault(parent, {}), parents, values)[name] = (
            json.loads(text)
        )
    return values


def _check_known(config: Any, overrides: Fields) -> None:
    """A config takes any keyword, so a misspelt field would switch nothing and pass."""
    for key, value in overrides:
        if _RANDOM_AT_RUN_TIME.search(key) and json.loads(value):
            raise ValueError(
                f"{key} stays off, since two runs with it would differ; the dropout check turns dropout on"
            )
        _check_keys(config, config, _with_fields({}, ((key, value),)))


def _check_keys(config: Any, present: Any, given: dict[str, Any]) -> None:
    """`present` is `config`, or what it holds at the place where `given` goes."""
    for name, value in given.items():
        if isinstance(present, transformers.PreTrainedConfig):
            config = present
            # Several models read head_dim although their config doesn't declare it.
            if not hasattr(config, name) and name != "head_dim":
                raise ValueError(f"{type(config).__name__} has no field {name!r}")
            inner = getattr(config, name, None)
        else:
            entries = present if isinstance(present, dict) else {}
            # A mapping may gain a key, such as a rotary `factor` or a layer's number.
            if name not in entries and not name.isdecimal() and name not in _keys_in_code(type(config)):
                close = difflib.get_close_matches(name, list(map(str, entries)), 1)
                hint = f"; did you mean {close[0]}?" if close else ""
                raise ValueError(f"nothing in {config.model_type} reads a key {name!r}{hint}")
            inner = entries.get(name)
        if isinstance(value, dict):
            _check_keys(config, inner, value)


def _keys_in_code(config_class: type) -> set[str]:
    """The quoted words and config fields of a model's own files, and of the rotary code that all share."""
    files = [*Path(inspect.getfile(config_class)).parent.glob("*.py"), Path(modeling_rope_utils.__file__)]
    quoted = {word for file in files for word in re.findall(r"[\"'](\w+)[\"']", file.read_text("utf-8"))}
    return quoted | set(inspect.signature(config_class).parameters)


def _set_randomness(config: Any, dropout: float) -> None:
    for name, value in vars(config).items():
        if isinstance(value, transformers.PreTrainedConfig):
            _set_randomness(value, dropout)
        elif _DROPOUT_FIELD.search(name) and dropout and type(value) in (int, float):
            setattr(config, name, dropout)
        elif isinstance(value, float) and _RANDOM_AT_RUN_TIME.search(name):
            setattr(config, name, 0.0)
