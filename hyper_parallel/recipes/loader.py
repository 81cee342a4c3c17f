"""Reads a recipe file."""

from pathlib import Path

import yaml
from pydantic import ValidationError

from hyper_parallel.recipes.schema import Recipe


def load_recipe(path: Path) -> Recipe:
    try:
        return Recipe.model_validate(yaml.safe_load(path.read_bytes()))
    except (OSError, yaml.YAMLError) as error:
        raise ValueError(f"recipe={str(path)!r} can't be read: {error}") from None
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or "the file"
        raise ValueError(f"recipe={str(path)!r}: {where}: {first['msg']}") from None
