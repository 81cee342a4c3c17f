"""A variant that may or may not exist for a model."""

from dataclasses import dataclass

from conformance.families.discovery.config_fields import Values


@dataclass(frozen=True)
class Proposal:
    """Of the `attempts`, the first that changes the model and leaves it working becomes the variant."""

    name: str
    attempts: list[Values]
    about_sizes: bool = False
