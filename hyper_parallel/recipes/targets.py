"""The functions that a recipe names with `_target_`."""

import inspect
from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any

from hyper_parallel.distributed.common.replacement import GIVEN, MARK
from hyper_parallel.recipes.schema import Target
from hyper_parallel.recipes.spelling import nearest


def imported(path: str) -> Any:
    try:
        return resolve_name(path)
    except Exception as error:  # importing runs the user's code
        owner, _, name = path.rpartition(".")
        is_misspelt = isinstance(error, AttributeError) and error.name == name and error.obj is not None
        public = [each for each in dir(getattr(error, "obj", None)) if not each.startswith("_")]
        hint = nearest(path, (f"{owner}.{each}" for each in public)) if is_misspelt else ""
        raise ValueError(f"{path!r} can't be imported: {error}{hint}") from None


def factory_of(target: Target) -> Callable[..., Any]:
    factory = imported(target.path)
    if not hasattr(factory, MARK):
        raise ValueError(f"{target.path!r} is not marked with @hyper_parallel.module_replacement")
    if taken := [name for name in GIVEN if name in target.arguments]:
        raise ValueError(f"{taken[0]} is passed to every factory, so a recipe can't set it")
    require_known_arguments(factory, target)
    try:
        inspect.signature(factory).bind(**dict.fromkeys(GIVEN), **target.arguments)
    except TypeError as error:
        raise ValueError(f"{target.path!r} is {error}") from None
    return factory


def only_rearranges(target: Target) -> bool:
    try:
        return getattr(factory_of(target), MARK)
    except ValueError:  # which applying the recipe will report, with the entry
        return False


def require_known_arguments(function: Any, target: Target) -> None:
    if not callable(function):
        raise ValueError(f"{target.path!r} is no function")
    parameters = inspect.signature(function).parameters
    if all(each.kind is not each.VAR_KEYWORD for each in parameters.values()):
        for name in target.arguments.keys() - parameters.keys():
            valid = [each for each in parameters if each not in GIVEN]
            raise ValueError(f"{target.path!r} takes no argument {name!r}{nearest(name, valid)}")
