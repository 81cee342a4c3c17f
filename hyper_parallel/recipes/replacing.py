"""Puts a recipe's replacements and compute functions into a model, in a way that can be undone."""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import nn

from hyper_parallel.distributed.common.hooks import hooked_modules, keep_recorded_outputs
from hyper_parallel.distributed.common.replacement import ReplacementContext
from hyper_parallel.distributed.common.wrapping import COMPUTES_OTHERWISE, Forward, wrap_forward
from hyper_parallel.distributed.expert_parallel.archetypes import archetype_for_factory
from hyper_parallel.distributed.weights.weight_maps import note_replacement
from hyper_parallel.recipes.matching import Match
from hyper_parallel.recipes.schema import Target
from hyper_parallel.recipes.targets import factory_of, imported, require_known_arguments


def replace_modules(
    model: nn.Module, matches: Mapping[str, Match], context: ReplacementContext, undo: ExitStack
) -> dict[str, nn.Module]:
    """The module that each match stands for now. Inner ones come first, so that outer ones take them over."""
    modules = {name: model.get_submodule(name) for name in matches}
    for name in sorted(matches, key=lambda name: -name.count(".")):
        title, entry = matches[name]
        if not context.has(entry.when):
            continue
        try:
            if entry.replace_module:
                modules[name] = _replace(model, name, entry.replace_module, context, undo)
            if entry.local_compute_fn and not archetype_for_factory(entry.local_compute_fn.path):
                _compute_with(modules[name], entry.local_compute_fn, undo)
        except ValueError as error:
            raise ValueError(f"{title} can't replace {name}: {error}") from error
    present = set(model.modules())
    for name in (name for name, module in modules.items() if module not in present):
        raise ValueError(f"{matches[name].title} matches {name}, which the replacement around it has dropped")
    return modules


def _replace(
    model: nn.Module, name: str, target: Target, context: ReplacementContext, undo: ExitStack
) -> nn.Module:
    if not name:
        raise ValueError("the model itself can't be replaced")
    source, factory = model.get_submodule(name), factory_of(target)
    try:
        made = factory(module=source, module_fqn=name, context=context, **target.arguments)
    except (ValueError, NotImplementedError):
        raise
    except Exception as error:
        raise ValueError(f"{target.path!r} raised {type(error).__name__}: {error}") from error
    if not isinstance(made, nn.Module):
        raise ValueError(f"{target.path!r} returned {type(made).__name__}, not an nn.Module")
    if made is not source:
        _require_ties_kept(model, source, made)
        _require_hooks_kept(source, made)
        if source not in made.modules():
            keep_recorded_outputs(model, name, made)
        model.set_submodule(name, note_replacement(source, made))
        undo.callback(model.set_submodule, name, source)
    return made


def _require_ties_kept(model: nn.Module, source: nn.Module, made: nn.Module) -> None:
    if dropped := set(source.parameters()).difference(made.parameters()):
        inside = set(source.modules())
        for name, module in model.named_modules():
            if module not in inside and not dropped.isdisjoint(module.parameters(recurse=False)):
                raise ValueError(
                    f"its weight is tied to that of {name}, so the replacement must take it over"
                )


def _require_hooks_kept(source: nn.Module, made: nn.Module) -> None:
    kept, hooked = set(made.modules()), hooked_modules(source)
    for name, part in source.named_modules():
        if (title := name or type(part).__name__) in hooked and part not in kept:
            raise ValueError(
                f"{title} has a hook, which the replacement would lack; register it after parallelize"
            )


def _compute_with(module: nn.Module, target: Target, undo: ExitStack) -> None:
    require_known_arguments(function := imported(target.path), target)
    if "forward" in vars(module):
        undo.callback(vars(module).__setitem__, "forward", module.forward)
    else:
        undo.callback(vars(module).pop, "forward")
    vars(module)[COMPUTES_OTHERWISE] = True
    undo.callback(vars(module).pop, COMPUTES_OTHERWISE)
    wrap_forward(module, partial(_in_place_of, partial(function, module, **target.arguments)))


def _in_place_of(function: Forward, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)
