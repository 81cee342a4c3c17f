"""Conditions of how users load and train a model. They go with any config. Free of torch."""

from conformance.families.subject import Variant, as_fields


def _usage(name: str, **fields: str) -> Variant:
    return Variant(name, as_fields(fields), about_usage=True)


FROZEN = _usage("frozen_weights")
LOADED = _usage("from_pretrained")
CHECKPOINTED = _usage("gradient_checkpointing")
FLOAT32 = _usage("float32")
# The others need a GPU, or a paged cache. flex_attention has no backward pass on a CPU.
EAGER_ATTENTION = _usage("eager_attention", attn_implementation="eager")
GROUPED_EXPERTS = _usage("grouped_mm", experts_implementation="grouped_mm")
BATCHED_EXPERTS = _usage("batched_mm", experts_implementation="batched_mm")

OF_EVERY_MODEL = (FROZEN, LOADED, CHECKPOINTED, FLOAT32, EAGER_ATTENTION)
OF_EXPERTS = (GROUPED_EXPERTS, BATCHED_EXPERTS)
