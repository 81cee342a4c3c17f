"""The model types that the installed transformers has."""

import functools

import transformers

from conformance.families.classes import class_names
from conformance.families.heads import Head, Named, family_names


@functools.cache
def discoverable_families() -> dict[str, Named]:
    return family_names(class_names)


def causal_lm_types() -> list[str]:
    return sorted(class_names(Head.CAUSAL_LM))


def types_with_tp_plan() -> list[str]:
    """Those whose own config class has one. A wrapper such as gemma3 is met through its text type."""
    return [name for name in causal_lm_types() if transformers.CONFIG_MAPPING[name].base_model_tp_plan]
