"""Learns what a factory builds by reading its source. Imports and runs nothing, and knows no model."""

import ast
import inspect
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from hyper_parallel.codegen.inline.scopes import Origin, Source, source_of
from hyper_parallel.distributed.expert_parallel.archetypes import archetype_for_factory

__all__ = [
    "ReplacementArgument",
    "ReplacementTarget",
    "adapter_path_parts",
    "archetype_for_factory",
    "class_name_of",
    "family_from_target",
    "replacement_target",
]

_FAMILY = re.compile(r"hyper_parallel\.models\.(?P<family>[^.]+)(?P<adapter>\.adapter(?![^.]))?")


@dataclass(frozen=True)
class ReplacementArgument:
    """`value` is the argument's source, or None when it is one of the factory's parameters.

    `name` is `*` or `**` for unpacked arguments, and the position where the class's signature is unknown.
    """

    name: str
    value: str | None = None


@dataclass(frozen=True)
class ReplacementTarget:
    """`wraps_source`: it is given the replaced module. `interface`: the kernel entry that it is given."""

    component: str
    module: str
    wraps_source: bool = False
    arguments: tuple[ReplacementArgument, ...] = ()
    interface: str | None = None


def replacement_target(factory: Callable[..., Any]) -> ReplacementTarget | None:
    """None unless the source can be read, and every `return` gives the same direct call of a class."""
    if (source := source_of(factory)) is None:
        return None
    targets = {_target_of(source, source.assigned(value)) for value in source.returned()}
    return targets.pop() if len(targets) == 1 else None


def class_name_of(path: str | None) -> str | None:
    return path.rpartition(".")[2] if path else None


def family_from_target(target: str | None) -> str | None:
    found = _FAMILY.match(target or "")
    return found["family"] if found else None


def adapter_path_parts(target: str | None) -> bool:
    """Whether the dotted path lies in a family's adapter."""
    found = _FAMILY.match(target or "")
    return bool(found and found["adapter"])


def _target_of(source: Source, call: ast.expr | None) -> ReplacementTarget | None:
    if not isinstance(call, ast.Call) or not (origin := source.origin(call.func)):
        return None
    if (place := _class_at(origin)) is None:
        return None
    given = list(_named_arguments(call, origin.loaded()))
    others = [(name, value) for name, value in given if name != "module" or not source.is_parameter(value)]
    arguments = tuple(
        ReplacementArgument(name, None if source.is_parameter(value) else ast.unparse(value))
        for name, value in others
    )
    entries = (value.id for _, value in others if isinstance(value, ast.Name) and _is_entry(source, value))
    return ReplacementTarget(*place, len(others) < len(given), arguments, next(entries, None))


def _class_at(origin: Origin) -> tuple[str, str] | None:
    """Its name and its module. What has not been imported yet is told by its spelling."""
    if not origin.attributes:
        return None
    *owners, name = origin.attributes
    kind, module = origin.loaded(), ".".join([origin.module, *owners])
    if kind is None:
        return (
            (name, module) if _is_spelt_as_class(name) and not any(map(_is_spelt_as_class, owners)) else None
        )
    if not inspect.isclass(kind) or "." in kind.__qualname__:
        return None
    if kind.__name__ == name and Origin(module, (name,)).loaded() is kind:
        return name, module
    return kind.__name__, kind.__module__


def _is_spelt_as_class(name: str) -> bool:
    return name.lstrip("_")[:1].isupper()


def _named_arguments(call: ast.Call, kind: Any) -> Iterator[tuple[str, ast.expr]]:
    parameters = list(inspect.signature(kind.__init__).parameters.values())[1:] if kind else []
    names = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    for position, value in enumerate(call.args):
        if isinstance(value, ast.Starred):
            names = []
            yield "*", value.value
        else:
            yield names[position] if position < len(names) else str(position), value
    for keyword in call.keywords:
        yield keyword.arg or "**", keyword.value


def _is_entry(source: Source, name: ast.Name) -> bool:
    if source.assigned(name) is not name or not (origin := source.origin(name)) or not origin.attributes:
        return False
    owner = Origin(origin.module).loaded()
    return callable(origin.loaded()) if owner else not origin.attributes[-1].isupper()
