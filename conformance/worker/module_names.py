"""The reference's name for each module of a port, however the port wraps or replaces them."""

from collections.abc import Mapping

from torch import nn

# Each module, and its name. A wrapper and what it wraps may share one.
Names = dict[nn.Module, str]


def own_names(model: nn.Module) -> Names:
    return {module: name for name, module in model.named_modules()}


def reference_names(port: nn.Module, original: Mapping[nn.Module, str]) -> Names:
    """`original` is `own_names` of the reference's copy, from before the port changed it.

    A module that survives keeps its name. A new one takes the name of the place that it is in.
    """
    known, names = set(original.values()), {port: ""}

    def visit(module: nn.Module, name: str) -> None:
        for attribute, child in module.named_children():
            place = original.get(child, f"{name}.{attribute}".lstrip("."))
            if place in known:
                names.setdefault(child, place)
            visit(child, place if place in known else name)

    visit(port, "")
    return names


def without_stand_ins(names: Names, original: Mapping[nn.Module, str]) -> Names:
    """A pipeline stage has empty modules in the places of the other stages' own."""
    return {
        module: name
        for module, name in names.items()
        if module in original or next(module.parameters(), None) is not None
    }


def unnamed_modules(port: nn.Module, names: Names) -> Names:
    """Those with weights that stand in no place of the reference, by the port's own names."""
    return {
        module: name
        for name, module in port.named_modules()
        if module not in names and next(module.parameters(), None) is not None
    }


def names_for_places(port: nn.Module, names: Names) -> Names:
    """For hangs and crashes. In a tree of the port's own, the reference's names would be too coarse."""
    unnamed = unnamed_modules(port, names)
    if len(unnamed) <= len(names):
        return names
    return {
        module: name
        for module in port.modules()
        if (name := names.get(module, unnamed.get(module))) is not None
    }
