"""Reads a recipe file."""

import copy
import functools
import re
from pathlib import Path
from typing import Any, get_args

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from hyper_parallel.recipes.schema import KINDS, STYLES, Axis, Recipe, Unsplit, entry_name
from hyper_parallel.recipes.spelling import nearest

MAX_BYTES, MAX_VALUES, MAX_DEPTH = 2**20, 50_000, 32


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, of which PyYAML would keep the last."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        # Before `<<` has merged in keys, which the mapping's own may override.
        mapping = super().compose_mapping_node(anchor)
        lines: dict[str, int] = {}
        for key in (key for key, _ in mapping.value if isinstance(key, yaml.ScalarNode)):
            line = key.start_mark.line + 1
            if key.value in lines:
                raise ValueError(
                    f"line {line} repeats the key {key.value!r} of line {lines[key.value]} in one mapping"
                )
            lines[key.value] = line
        return mapping


# Reads `1e-6` as the number that people mean. YAML 1.1 wants a dot and a signed exponent.
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$"), None)


def load_recipe(path: Path) -> Recipe:
    try:
        with path.expanduser().open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        written = copy.deepcopy(_parsed(content))
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise ValueError(f"recipe={str(path)!r} can't be read: {error}") from None
    try:
        return Recipe.model_validate(written)
    except ValidationError as error:
        # A misspelt key also shows as a missing one, which says less.
        first = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
        raise ValueError(f"recipe={str(path)!r}: {_describe(first, written)}") from None


@functools.lru_cache(maxsize=8)
def _parsed(content: bytes) -> Any:
    _require_within_limits(content)
    return yaml.load(content, _Loader)


def _require_within_limits(content: bytes) -> None:
    """Counts an alias as all that it stands for, without building it."""
    if len(content) > MAX_BYTES:
        raise ValueError(f"it has more than {MAX_BYTES} bytes")
    values = 0
    sizes: dict[str | None, tuple[int, int]] = {}  # by anchor: values and depth
    unclosed: list[tuple[str | None, int]] = []  # the anchor, and the values before it
    deepest = [0]  # for the top and each unclosed collection
    for event in yaml.parse(content, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            unclosed.append((event.anchor, values))
            deepest.append(len(unclosed))
            sizes[event.anchor] = (1, MAX_DEPTH + 1)  # an alias inside its own anchor nests without end
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            (anchor, before), depth = unclosed.pop(), deepest.pop()
            sizes[anchor] = (values - before, depth - len(unclosed))
            deepest[-1] = max(deepest[-1], depth)
        elif isinstance(event, yaml.NodeEvent):
            count, depth = sizes.get(event.anchor, (1, 0)) if isinstance(event, yaml.AliasEvent) else (1, 0)
            values += count
            deepest[-1] = max(deepest[-1], len(unclosed) + depth)
        if values > MAX_VALUES:
            raise ValueError(f"it has more than {MAX_VALUES} values, aliases counted")
        if deepest[-1] > MAX_DEPTH:
            raise ValueError(f"it nests more than {MAX_DEPTH} deep, aliases counted")


def _describe(error: ErrorDetails, written: Any) -> str:
    place, valid_keys = list[Any](error["loc"]), list(Recipe.model_fields)
    if place[:1] == ["plan_overrides"] and len(place) > 1:
        entry = list(written["plan_overrides"])[place[1]]
        name = entry_name(place[1], entry.get("match") if isinstance(entry, dict) else None)
        if error["type"] == "union_tag_invalid":
            return f"{name}: there is no style {entry['style']!r}{nearest(entry['style'], STYLES)}"
        if place[3:] == ["when"]:
            return f"{name}: there is no axis {entry['when']!r}{nearest(entry['when'], get_args(Axis))}"
        is_style_key = any(place[-1] in kind.model_fields for kind in STYLES.values())
        if place[2:3] == ["Unsplit"] and error["type"] == "extra_forbidden" and is_style_key:
            return f"{name}: {place[-1]!r} belongs to a style, so it needs the key 'style'"
        if len(place) > 2:  # pydantic puts the entry's kind third
            valid_keys = list(KINDS[place[2]].model_fields)
            valid_keys += ["style", "layouts"] * (KINDS[place[2]] is Unsplit)
        place = [name, *place[3:]]
    if error["type"] == "extra_forbidden":
        *place, key = place
        return ": ".join([*place, f"there is no key {key!r}{nearest(key, valid_keys)}"])
    return ": ".join([*map(str, place or ["the file"]), error["msg"].removeprefix("Value error, ")])
