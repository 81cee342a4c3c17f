"""One folder for each family, named by its `model_type`."""

from pathlib import Path
from typing import Any


def builtin_recipes() -> dict[str, Path]:
    return {path.parent.name: path for path in sorted(Path(__file__).parent.glob("*/recipe.yaml"))}


def recipe_for(config: Any) -> Path | None:
    """A family's recipe serves its text model too."""
    recipes, family = builtin_recipes(), getattr(config, "model_type", None) or ""
    return recipes.get(family) or recipes.get(family.removesuffix("_text"))
