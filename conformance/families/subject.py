"""All that decides a reference and its batches. Free of torch."""

import json
import re
from dataclasses import dataclass
from typing import Any

from conformance.families.heads import Head

# Config fields, with dots for nested ones, and their values as JSON.
Fields = tuple[tuple[str, str], ...]


def as_fields(values: dict[str, Any]) -> Fields:
    return tuple((key, json.dumps(value)) for key, value in values.items())


@dataclass(frozen=True)
class Variant:
    """One condition, or the several that it `merges`. `about_sizes`: a mesh may not divide its sizes."""

    name: str
    fields: Fields = ()
    odd_lengths: bool = False
    about_sizes: bool = False
    only_under_pp: bool = False
    # It changes the tower, or gives a text model its own.
    sees_images: bool = False
    merges: tuple[str, ...] = ()
    # It is about how the model is loaded and trained, not about its shape.
    about_usage: bool = False

    @property
    def conditions(self) -> tuple[str, ...]:
        return self.merges or (() if self.name == "base" else (self.name,))


BASE = Variant("base", about_sizes=True)
# A case's own subject, and those with dropout on or in another dtype.
SUBJECTS_CACHED = 3
PIXEL_ARGUMENTS = ("pixel_values", "image_pixel_values")
LAYER_COUNT = re.compile(r"(^|\.)((num|n)_\w*layers?|(en|de)coder_layers|depth)$")


@dataclass(frozen=True)
class ImageInputs:
    """How a discovered model takes images: in which of the `image_layouts`, and as which `argument`."""

    layout: str
    argument: str
    # The argument that marks the placeholder tokens, if the model has one.
    marker: str | None = None
    # For images of a fixed size: a token for each `stride` patches of a side, or as many as a field says.
    stride: int = 1
    tokens_field: str | None = None
    # Some models raise in `generate` once they emit the placeholder token themselves.
    in_prompts: bool = True
    # The config's fields for the tokens before and, with most, after an image, if the model looks for them.
    delimiters: tuple[str, ...] = ()


@dataclass(frozen=True)
class CustomCode:
    """Classes that a config's `auto_map` names, in the folder or hub repository `place`."""

    place: str
    config_class: str | None
    model_class: str


@dataclass(frozen=True)
class Shrinkage:
    """How a user's config became the small `config`. `changes` has each field's name, old and new JSON."""

    changes: tuple[tuple[str, str, str], ...]
    weights_before: int
    weights_after: int
    notes: tuple[str, ...]
    config: str


@dataclass(frozen=True)
class Family:
    """A user's family has its builders as `path.py:name`. One that can't be judged has a `skip_reason`."""

    name: str
    fields: Fields = ()
    variants: tuple[Variant, ...] = (BASE,)
    groups: tuple[str, ...] = ()
    # As Qwen's packed patches. A discovered model has `images` instead.
    sees_images: bool = False
    meshes: tuple[str, ...] = ("tp=2", "tp=4")
    full_level_meshes: tuple[str, ...] = ("tp=3",)
    reference_builder: str | None = None
    batch_builder: str | None = None
    skip_reason: str | None = None
    # The mesh of two axes that the quick level takes, where the port has them.
    crossed_mesh: str | None = None
    # For a text model that can have a tower: the fields that go with one.
    tower: Fields = ()
    images: ImageInputs | None = None
    # Set only if the user trusts it.
    code: CustomCode | None = None
    shrinkage: Shrinkage | None = None
    # For a shrunk model, which has no condition on its experts that would tell.
    has_experts: bool = False
    # Custom code for another version of transformers often trains, but fails in `generate`.
    generates: bool = True
    head: Head = Head.CAUSAL_LM

    @property
    def model_type(self) -> str:
        return self.name.removesuffix(self.head.suffix)

    @property
    def has_prompts(self) -> bool:
        return self.generates and self.head.generates and not self.batch_builder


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
    has_dropout: bool = False
    # The features that the port has declined. Batches and calls go without them.
    declined: frozenset[str] = frozenset()
    # In bfloat16: the port gets the same weights in float32, and its optimizer steps keep that precision.
    has_master_weights: bool = False

    @property
    def trains_on_images(self) -> bool:
        return self.packs_patches or self.family.images is not None

    @property
    def sees_images(self) -> bool:
        """Whether its prompts have images too."""
        return self.packs_patches or bool(self.family.images and self.family.images.in_prompts)

    @property
    def packs_patches(self) -> bool:
        """Whether it takes images and videos as Qwen does, with `image_grid_thw`."""
        return self.family.sees_images or self.variant.sees_images

    def has(self, condition: Variant) -> bool:
        return condition.name in self.variant.conditions
