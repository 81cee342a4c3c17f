"""One folder for each family, named by its `model_type`."""

from pathlib import Path
from typing import Any


def builtin_recipes() -> dict[str, Path]:
    return {path.parent.name: path for path in sorted(Path(__file__).parent.glob("*/recipe.yaml"))}


def recipe_for(config: Any) -> Path:
    """A family's recipe serves its text model too."""
    recipes, family = builtin_recipes(), getattr(config, "model_type", None)
    if found := recipes.get(family or "") or recipes.get((family or "").removesuffix("_text")):
        return found
    raise NotImplementedError(
        f"no recipe for model_type {family!r}, only for {', '.join(recipes)}; pass your own as recipe="
    )
