"""Finds the modules that peft has put into a model, without importing peft."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn


class Slot(NamedTuple):
    """`path` is the name of `module` in the model, and `name` its name in `parent`."""

    path: str
    parent: nn.Module
    name: str
    module: Any


def peft_classes(module: nn.Module) -> set[str]:
    """The names of peft's classes that `module` is an instance of."""
    return {kind.__name__ for kind in type(module).__mro__ if kind.__module__.startswith("peft.")}


def is_adapted(module: nn.Module) -> bool:
    return "BaseTunerLayer" in peft_classes(module)


def is_saved(module: nn.Module) -> bool:
    """One of `modules_to_save`."""
    return "ModulesToSaveWrapper" in peft_classes(module)


def base_of(wrapper: Any) -> Any:
    return wrapper.original_module if is_saved(wrapper) else wrapper.get_base_layer()


def wrapper_slots(model: nn.Module, prefix: str = "") -> Iterator[Slot]:
    """The outermost wrappers, under each of their names."""
    for name, child in model._modules.items():  # `named_children` lists a shared module once
        if child is not None and (is_adapted(child) or is_saved(child)):
            yield Slot(prefix + name, model, name, child)
        elif child is not None:
            yield from wrapper_slots(child, f"{prefix}{name}.")


def nested(wrapper: Any) -> Iterator[Any]:
    """Each of a module's `target_parameters` has a wrapper of its own."""
    yield wrapper
    if is_adapted(wrapper) and is_adapted(wrapper.base_layer):
        yield from nested(wrapper.base_layer)


def lineage(model: nn.Module, path: str) -> list[nn.Module]:
    """The module at `path` and those around it, the outermost first."""
    names = path.split(".")
    return [model.get_submodule(".".join(names[:length])) for length in range(len(names) + 1)]
