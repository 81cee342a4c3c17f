"""A family for any causal-LM `model_type` of transformers: a small config, and its variants."""

from conformance.families.discovery.family import discover_family
from conformance.families.discovery.model_types import causal_lm_types, types_with_tp_plan

__all__ = ["causal_lm_types", "discover_family", "types_with_tp_plan"]
