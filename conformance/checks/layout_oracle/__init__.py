"""Judges layout rules: each op runs on gloo ranks through its rule, and is compared with the unsplit op."""

from conformance.checks.layout_oracle.judging import judge_rules

__all__ = ["judge_rules"]
