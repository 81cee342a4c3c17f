"""All that decides a reference and its batches. Free of torch."""

import json
from dataclasses import dataclass
from typing import Any

# Config fields, with dots for nested ones, and their values as JSON.
Fields = tuple[tuple[str, str], ...]


def as_fields(values: dict[str, Any]) -> Fields:
    return tuple((key, json.dumps(value)) for key, value in values.items())


@dataclass(frozen=True)
class Variant:
    """`about_sizes`: its outcome depends on the mesh's size, so the quick level runs it on every mesh."""

    name: str
    fields: Fields = ()
    odd_lengths: bool = False
    about_sizes: bool = False
    only_under_pp: bool = False
    # It changes the tower, or gives a text model its own.
    sees_images: bool = False


BASE = Variant("base", about_sizes=True)


@dataclass(frozen=True)
class Family:
    """A user's family has its builders as `path.py:name`. One that can't be judged has a `skip_reason`."""

    name: str
    fields: Fields = ()
    variants: tuple[Variant, ...] = (BASE,)
    groups: tuple[str, ...] = ()
    sees_images: bool = False
    meshes: tuple[str, ...] = ("tp=2", "tp=4")
    full_level_meshes: tuple[str, ...] = ("tp=3",)
    reference_builder: str | None = None
    batch_builder: str | None = None
    skip_reason: str | None = None
    # For the library alone: (mesh, variant) pairs at the quick level, and more meshes at the full one.
    axis_cases: tuple[tuple[str, str], ...] = ()
    axis_meshes: tuple[str, ...] = ()
    # For a text model that can have a tower: the fields that go with one.
    tower: Fields = ()


# Under `--hp-family all`, the subject of the layout cases that judge every rule. It has no model.
EVERY_RULE = Family("all")


@dataclass(frozen=True)
class Subject:
    """`checkpoint`, a folder or hub id, stands in for the family's small config and drawn weights."""

    family: Family
    variant: Variant = BASE
    overrides: Fields = ()
    checkpoint: str | None = None
    dtype: str = "float64"
    seed: int = 0
    # What the exact reference computes in. Some models give NaN in float64.
    widest_dtype: str = "float64"

    @property
    def sees_images(self) -> bool:
        return self.family.sees_images or self.variant.sees_images
