"""Families that users bring. Free of torch."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import entry_points
from typing import TYPE_CHECKING, Any

from conformance.families import subject
from conformance.importing import target_of

if TYPE_CHECKING:
    from torch import Generator, nn

_ENTRY_POINTS = "conformance.families"


@dataclass(frozen=True)
class Family:
    """A model of your own to judge ports against. The builders are functions at a module's top level.

    `reference(**fields)` builds the plain model, with a variant's fields; the judge draws its weights.
    `batch(index, generator)` returns the keyword arguments of call 0 or 1, drawn from `generator`.
    Without `batch`, the model must be a transformers causal LM.
    """

    name: str
    reference: Callable[..., nn.Module]
    batch: Callable[[int, Generator], Mapping[str, Any]] | None = None
    variants: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    meshes: Sequence[str] = ("tp=2", "tp=4")
    groups: Sequence[str] = ()


def registered_families(from_hooks: Iterable[Family | Iterable[Family]]) -> list[subject.Family]:
    found = [*from_hooks, *(entry.load() for entry in entry_points(group=_ENTRY_POINTS))]
    return [as_data(family) for each in found for family in (each if isinstance(each, Iterable) else [each])]


def as_data(family: Family) -> subject.Family:
    """In the form that crosses to the judge and the ranks."""
    if not isinstance(family, Family):
        raise ValueError(f"{family!r} is registered as a family, but is no conformance.Family")
    for name in (family.name, *family.variants):
        if not re.fullmatch(r"\w[\w.+]*", name):  # they become folder names and parts of ids
            raise ValueError(f"the name {name!r} may have only letters, digits, _, . and +")
    try:
        variants = {"base": {}, **family.variants}
        return subject.Family(
            family.name,
            variants=tuple(
                subject.Variant(name, subject.as_fields(dict(fields)), about_sizes=True)
                for name, fields in variants.items()
            ),
            groups=tuple(family.groups),
            meshes=tuple(family.meshes),
            full_level_meshes=(),
            reference_builder=target_of(family.reference),
            batch_builder=target_of(family.batch) if family.batch else None,
        )
    except (TypeError, ValueError) as error:
        raise ValueError(f"family {family.name}: {error}") from None
