"""Which of a model's layers are alike, and which of its modules a copy has too. Reads no weight's values."""

import re
from collections.abc import Hashable, Iterator
from typing import Any

from torch import nn

# Attributes that differ between layers which compute alike.
_INCIDENTAL = re.compile(r"^_|idx|index$|layer_(id|num)|^training$|checkpointing")


class Structure:
    """A module's twin is the same module in the first layer of its kind. Only twins need to be studied."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.modules: dict[str, nn.Module] = dict(model.named_modules())
        self.stacks = dict(stacks_in(model))
        self.twins = {name: name for name in self.modules}
        # By a stack's length: the fewest first layers that have every kind.
        self.depths: dict[int, int] = {}
        kinds = getattr(model.config.get_text_config(), "layer_types", None) or ()
        for prefix, stack in self.stacks.items():
            first: dict[Hashable, int] = {}
            for index, layer in enumerate(stack):
                named_kind = str(kinds[index]) if len(kinds) == len(stack) else None
                twin = first.setdefault((named_kind, fingerprint(layer)), index)
                for name, _ in layer.named_modules(prefix=f"{prefix}.{index}"):
                    other = name.replace(f"{prefix}.{index}", f"{prefix}.{twin}", 1)
                    if name in self.modules and other in self.modules:
                        self.twins[name] = other
            self.depths[len(stack)] = max(self.depths.get(len(stack), 2), max(first.values()) + 1)

    def layers(self) -> list[str]:
        names = (f"{prefix}.{index}" for prefix, stack in self.stacks.items() for index in range(len(stack)))
        return [name for name in names if name in self.modules]

    def unlike(self, copy: nn.Module) -> list[str]:
        """The modules that `copy` has otherwise, whatever their sizes: an adapter, or a patched `forward`."""
        theirs = dict(copy.named_modules())
        counterparts = {name: theirs.get(name, theirs.get(twin)) for name, twin in self.twins.items()}
        return [
            name
            for name, other in counterparts.items()
            if other is None or self.twins[name] not in theirs or _form(other) != _form(self.modules[name])
        ]

    def matrix_size(self, name: str, recurse: bool = True) -> int:
        return sum(each.numel() for each in self.modules[name].parameters(recurse) if each.ndim > 1)


def stacks_in(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.ModuleList]]:
    """The outermost lists of modules."""
    for name, child in module.named_children():
        if not isinstance(child, nn.ModuleList):
            yield from stacks_in(child, f"{prefix}{name}.")
        elif len(child) and all(layer is not None for layer in child):
            yield f"{prefix}{name}", child


def fingerprint(module: nn.Module) -> Hashable:
    """Equal for modules that compute alike: their classes, shapes, switches and sizes."""
    return tuple(
        (
            name,
            _form(part),
            tuple(weight.shape for weight in part.parameters(recurse=False)),
            tuple(
                (key, value)
                for key, value in vars(part).items()
                if (value is None or isinstance(value, int | str)) and not _INCIDENTAL.search(key)
            ),
        )
        for name, part in module.named_modules()
    )


def is_within(name: str, outer: str) -> bool:
    return not outer or name == outer or name.startswith(f"{outer}.")


def _form(module: nn.Module) -> tuple[Any, ...]:
    # Hub kernels set a `forward` too, and compute the same.
    is_patched = "forward" in vars(module) and not hasattr(type(module), "kernel_layer_name")
    weights = tuple((name, weight.ndim) for name, weight in module.named_parameters(recurse=False))
    return type(module), is_patched, weights
