"""A recipe in the making, written out for the model or for its small copy."""

import fnmatch
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from torch import nn

from hyper_parallel.autorecipe.proposals import Split
from hyper_parallel.autorecipe.structure import Structure, is_within
from hyper_parallel.autorecipe.tracing import Trace
from hyper_parallel.distributed.context_parallel.token_mixers import keeps_a_state, takes_any_attention
from hyper_parallel.recipes.matching import for_every_layer, outermost
from hyper_parallel.recipes.schema import Loss, Recipe

Value = TypeVar("Value")
Select = Callable[[list[str]], list[str]]
_DIGIT = "[0-9]"


@dataclass(frozen=True)
class Draft:
    """All names are those of twins."""

    structure: Structure
    split: Split = field(default_factory=dict)
    fsdp_units: Collection[str] = ()
    conditional: Collection[str] = ("",)
    read_from_above: Mapping[str, int] = field(default_factory=dict)
    loss: Loss = "other"
    layer_outputs: int = 0
    whole_sequence: Collection[str] = ()
    shared_towers: tuple[str, ...] = ()

    def recipe(self, small: nn.Module | None = None) -> Recipe:
        """For the model, or else for `small`."""
        twins = self.structure.twins
        names = list(twins if small is None else dict(small.named_modules()))

        def spread(by_twin: Mapping[str, Value], select: Select = outermost) -> dict[str, Value]:
            by_name = {name: by_twin[twins[name]] for name in names if twins.get(name) in by_twin}
            return _as_globs(by_name, names, select)

        by_twin = {name: each.real if small is None else each.small for name, each in self.split.items()}
        entries = [
            {"match": match, **entry} | ({"optional": True} if match.endswith(_DIGIT * 2) else {})
            for match, entry in spread(by_twin, list).items()
        ]
        keys: dict[str, Any] = {
            "conditional": list(spread(dict.fromkeys(self.conditional, True))),
            "read_from_above": spread(self.read_from_above),
            "whole_sequence": list(spread(dict.fromkeys(self.whole_sequence, True))),
            "shared_towers": list(self.shared_towers),
            "layer_outputs": self.layer_outputs,
            "loss": self.loss if self.loss != "causal" else None,
        }
        return Recipe.model_validate(
            {
                "version": 1,
                "plan_overrides": entries,
                "fsdp_units": list(spread(dict.fromkeys(self.fsdp_units, True))),
                **{key: value for key, value in keys.items() if value},
            }
        )


def _as_globs(by_name: Mapping[str, Value], names: list[str], select: Select) -> dict[str, Value]:
    """Globs for a module of every layer, where all that `select` keeps of their matches have one value."""
    groups: dict[str, dict[str, Value]] = {}
    for name, value in by_name.items():
        groups.setdefault(for_every_layer(name), {})[name] = value
    found: dict[str, Value] = {}
    for glob, group in groups.items():
        first = next(iter(group.values()))
        # A star at the end would match a layer's parts too.
        numbered = [glob.removesuffix("*") + _DIGIT * digits for digits in (1, 2, 3)]
        for globs in ([glob], numbered) if all(value == first for value in group.values()) else ():
            matches = {each: select(fnmatch.filter(names, each)) for each in globs}
            if [name for own in matches.values() for name in own] == list(group):
                found |= {each: first for each, own in matches.items() if own}
                break
        else:
            found |= group
    return found


def conditional_modules(structure: Structure, trace: Trace, drops_layers: bool) -> list[str]:
    """What the traced call skipped, and what another may: layers under layerdrop, and experts in a list."""
    layers = set(structure.layers())
    reached = {
        ".".join(name.split(".")[:length]) for name in trace.used for length in range(name.count(".") + 2)
    }
    found: list[str] = []
    for name, module in structure.modules.items():
        if structure.twins[name] != name or next(module.parameters(), None) is None:
            continue
        is_a_choice = isinstance(module, nn.ModuleDict) or (
            isinstance(module, nn.ModuleList) and name not in structure.stacks
        )
        is_skipped = name not in reached or is_a_choice or (drops_layers and name in layers)
        if is_skipped and not any(is_within(name, outer) for outer in found):
            found.append(name)
    return found


def recurrent_mixers(structure: Structure) -> list[str]:
    """The parts of the layers that read earlier tokens otherwise than by attention, beside some attention.

    cp can only run them whole. Without any attention to split, it would save next to nothing.
    """
    parts = {
        name: part
        for layer in structure.layers()
        for leaf, part in structure.modules[layer].named_children()
        if structure.twins.get(name := f"{layer}.{leaf}") == name
    }
    others = [name for name, part in parts.items() if keeps_a_state(part) and not takes_any_attention(part)]
    return others if any(map(takes_any_attention, parts.values())) else []


def fsdp_units(structure: Structure, trace: Trace, conditional: Collection[str]) -> list[str]:
    """The layers that every call runs, and whose weights nothing else has or reads."""
    holders: dict[nn.Parameter, list[str]] = {}
    for name, weight in structure.model.named_parameters(remove_duplicate=False):
        holders.setdefault(weight, []).append(name)
    outer_readers = {
        name: name.rsplit(".", level)[0] if level <= name.count(".") else ""
        for name, level in trace.read_from_above.items()
    }
    sharing = {
        structure.twins[layer]
        for layer in structure.layers()
        for weight in structure.modules[layer].parameters()
        if not all(is_within(name, layer) for name in holders[weight])
    }
    return [
        layer
        for layer in structure.layers()
        if layer in trace.calls
        and layer not in sharing
        and structure.matrix_size(layer)
        and not any(is_within(layer, name) for name in conditional)
        and all(is_within(reader, layer) for name, reader in outer_readers.items() if is_within(name, layer))
    ]
