"""One folder for each family, named by its `model_type`."""

from pathlib import Path


def builtin_recipes() -> dict[str, Path]:
    return {path.parent.name: path for path in sorted(Path(__file__).parent.glob("*/recipe.yaml"))}
