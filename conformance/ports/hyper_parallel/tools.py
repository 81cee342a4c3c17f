"""The library's tools for reading models and files, with which the judge describes any port."""

from pathlib import Path

from hyper_parallel.recipes.loader import load_recipe
from hyper_parallel.tools.model_integration.structure_inventory import (
    build_model_inventory,
    diff_inventories,
    inspect_local_model_assets,
)

__all__ = ["build_model_inventory", "diff_inventories", "lfs_pointers", "recipe_problem"]


def lfs_pointers(folder: str) -> list[str]:
    return list(inspect_local_model_assets(folder)["checkpoint"]["lfs_pointers"])


def recipe_problem(path: str) -> str | None:
    try:
        load_recipe(Path(path))
    except ValueError as error:
        return str(error)
    return None
