"""A family for the user's own config: a small model with the structure of the large one."""

from conformance.families.shrinking.family import shrunk_family

__all__ = ["shrunk_family"]
