"""Which entry of a recipe applies to which module."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import NamedTuple

from torch import nn

from hyper_parallel.distributed.common.replacement import ReplacementContext
from hyper_parallel.recipes.schema import Entry, Recipe, Unsplit, entry_name
from hyper_parallel.recipes.spelling import nearest


class Match(NamedTuple):
    """`title` is what errors call the entry."""

    title: str
    entry: Entry


def match_entries(
    recipe: Recipe,
    modules: Mapping[str, nn.Module],
    context: ReplacementContext,
    towers: Collection[str] = (),
) -> dict[str, Match]:
    """By module name: the one entry that applies on this mesh. The others must fit the model too."""
    prefixes = tuple(f"{tower}." for tower in towers)
    unsplit = {name for name in modules if name in towers or name.startswith(prefixes)}
    found: dict[str, list[Match]] = defaultdict(list)
    for index, entry in enumerate(recipe.plan_overrides):
        title = entry_name(index, entry.match)
        names = [name for name in modules if fnmatchcase(name, entry.match)]
        names = [name for name in names if name not in unsplit or isinstance(entry, Unsplit)]
        if not names and not entry.optional:
            hint = nearest(entry.match, _spellings(modules))
            raise ValueError(f"{title} matches no module of {type(modules['']).__name__}{hint}")
        for name in names:
            for other in found[name]:
                if other.entry.when == entry.when or (
                    _applies(other.entry, context) and _applies(entry, context)
                ):
                    raise ValueError(
                        f"{other.title} and {title} give {name} two roles; join them in one entry"
                    )
            _require_type(title, name, modules[name], entry.module_type)
            found[name].append(Match(title, entry))
    return {
        name: each for name, matches in found.items() for each in matches if _applies(each.entry, context)
    }


def matching_names(key: str, globs: Iterable[str], modules: Collection[str]) -> list[str]:
    """For a top-level `key` that lists modules."""
    found = []
    for glob in globs:
        if not (names := [name for name in modules if fnmatchcase(name, glob)]):
            raise ValueError(f"{key}: {glob!r} matches no module{nearest(glob, _spellings(modules))}")
        found += outermost(names)
    return found


def outermost(names: Iterable[str]) -> list[str]:
    """A star at the end of a glob matches a layer's parts too. `names` are in the model's order."""
    found: list[str] = []
    for name in names:
        if not found or not name.startswith(f"{found[-1]}."):
            found.append(name)
    return found


def _applies(entry: Entry, context: ReplacementContext) -> bool:
    """A style for tp also tells the other axes what the module is."""
    return context.has(entry.when) or (entry.when == "tp" and not isinstance(entry, Unsplit))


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
