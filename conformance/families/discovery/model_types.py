"""The causal language models that the installed transformers has."""

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES


def causal_lm_types() -> list[str]:
    return sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)


def types_with_tp_plan() -> list[str]:
    """Those whose own config class has one. A wrapper such as gemma3 is met through its text type."""
    return [name for name in causal_lm_types() if transformers.CONFIG_MAPPING[name].base_model_tp_plan]
