"""The classes of a subject's config and model: transformers' own, or the custom code that the user trusts."""

import functools
from typing import Any

import transformers
from torch import nn
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.models.auto import modeling_auto
from transformers.models.auto.auto_factory import add_generation_mixin_to_remote_model
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

from conformance.families.heads import Head
from conformance.families.subject import CustomCode, Family, Subject


@functools.cache
def class_names(head: Head) -> dict[str, str]:
    """By model type. Of several, transformers takes the first unless a config names another."""
    table = getattr(modeling_auto, head.table)
    return {model_type: names if isinstance(names, str) else names[0] for model_type, names in table.items()}


def config_class_of(family: Family) -> Any:
    if family.code:
        return _custom_classes(family.code, family.name)[0]
    return transformers.CONFIG_MAPPING[family.model_type]


def model_from_config(subject: Subject, config: Any, **options: Any) -> nn.Module:
    if code := subject.family.code:
        return _custom_classes(code, subject.family.name)[1]._from_config(config, **options)
    return _auto_class(subject).from_config(config, trust_remote_code=False, **options)


def model_from_checkpoint(subject: Subject, config: Any, **options: Any) -> Any:
    code = subject.family.code
    loader = _custom_classes(code, subject.family.name)[1] if code else _auto_class(subject)
    return loader.from_pretrained(subject.checkpoint, config=config, trust_remote_code=False, **options)


def _auto_class(subject: Subject) -> Any:
    head = Head.IMAGE_TEXT if subject.packs_patches else subject.family.head
    return getattr(transformers, head.auto_class)


@functools.cache
def _custom_classes(code: CustomCode, model_type: str) -> tuple[Any, Any]:
    """The only place that runs a model's own code."""
    config_class: Any
    if code.config_class:
        config_class = get_class_from_dynamic_module(code.config_class, code.place)
        config_class.register_for_auto_class()  # so that a saved folder has the code, as the user's does
    else:
        config_class = transformers.CONFIG_MAPPING[model_type]
    model_class: Any = get_class_from_dynamic_module(code.model_class, code.place)
    model_class.register_for_auto_class("AutoModelForCausalLM")
    model_class = add_generation_mixin_to_remote_model(model_class)
    # A port that loads a saved folder then meets no prompt. transformers' own types must stay as they are.
    if model_type not in CONFIG_MAPPING_NAMES and config_class.model_type == model_type:
        transformers.AutoConfig.register(model_type, config_class, exist_ok=True)
        transformers.AutoModelForCausalLM.register(config_class, model_class, exist_ok=True)
    return config_class, model_class
