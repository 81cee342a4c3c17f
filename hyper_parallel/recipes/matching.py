"""Which entry of a recipe applies to which module."""

import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

from torch import nn

from hyper_parallel.recipes.schema import Override, Recipe, entry_name
from hyper_parallel.recipes.spelling import nearest


def match_entries(recipe: Recipe, modules: Mapping[str, nn.Module]) -> dict[str, tuple[str, Override]]:
    """By module name: its one entry, and what errors call that."""
    matches: dict[str, tuple[str, Override]] = {}
    for index, override in enumerate(recipe.plan_overrides):
        entry = entry_name(index, override.match)
        names = [name for name in modules if fnmatchcase(name, override.match)]
        if not names and not override.optional:
            hint = nearest(override.match, _spellings(modules))
            raise ValueError(f"{entry} matches no module of {type(modules['']).__name__}{hint}")
        for name in names:
            if name in matches:
                raise ValueError(f"{matches[name][0]} and {entry} give {name} two roles")
            _require_type(entry, name, modules[name], override.module_type)
            matches[name] = (entry, override)
    return matches


def for_every_layer(name: str) -> str:
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name)


def _spellings(names: Iterable[str]) -> set[str]:
    """Each name as a glob, whole and with its front left open."""
    globs = {for_every_layer(name) for name in names if name}
    tails = {glob[dot.end() :] for glob in globs for dot in re.finditer(r"\.", glob)}
    return globs | {f"*{joint}{tail}" for tail in tails if tail[0] != "*" for joint in ("", ".")}


def _require_type(entry: str, name: str, module: nn.Module, wanted: str | None) -> None:
    """By name, so that nothing is imported."""
    kinds = type(module).__mro__
    valid = [*(kind.__name__ for kind in kinds), *(f"{kind.__module__}.{kind.__name__}" for kind in kinds)]
    valid += [f"torch.nn.{kind.__name__}" for kind in kinds if getattr(nn, kind.__name__, None) is kind]
    if wanted is not None and wanted not in valid:
        raise ValueError(
            f"{entry} has module_type {wanted!r}, but {name} is a {kinds[0].__name__}{nearest(wanted, valid)}"
        )
