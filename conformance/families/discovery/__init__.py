"""A family for any `model_type` of transformers that has a known head: a small config, and its variants."""

from conformance.families.discovery.family import discover_family
from conformance.families.discovery.model_types import (
    causal_lm_types,
    discoverable_families,
    types_with_tp_plan,
)

__all__ = ["causal_lm_types", "discover_family", "discoverable_families", "types_with_tp_plan"]
