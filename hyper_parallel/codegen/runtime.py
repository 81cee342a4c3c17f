"""All that a generated modeling file imports to run."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from hyper_parallel.distributed.checkpoint.transformers_internals import export_as, initialise_through
from hyper_parallel.distributed.checkpoint.weights import weights_of
from hyper_parallel.distributed.common.hooks import hooked_modules
from hyper_parallel.distributed.common.options import Options
from hyper_parallel.distributed.tensor_parallel.boundaries import enter_tp, sum_over_tp
from hyper_parallel.distributed.weights import weight_maps
from hyper_parallel.recipes.schema import Recipe
from hyper_parallel.splitting import Instructions, check_setup, load_split, split

__all__ = ["enter_tp", "generated_entry_points", "note_replacement", "sum_over_tp"]


_SOURCE = "_hyper_parallel_source"


def note_replacement(source: nn.Module, replacement: nn.Module) -> nn.Module:
    """transformers initialises a module by its class, so the source stays at hand until that is done."""
    own = set(replacement.parameters(recurse=False))
    if own and own <= set(source.parameters(recurse=False)):
        vars(replacement)[_SOURCE] = source
    return weight_maps.note_replacement(source, replacement)


def generated_entry_points(
    namespace: Mapping[str, Any], plan_overrides: Sequence[Mapping[str, Any]], **other_keys: Any
) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """The file's `parallelize` and `from_pretrained`, which take the library's arguments but no recipe."""
    from transformers import PreTrainedModel  # here, since it imports all of the modeling code

    for kind in namespace.values():
        if PreTrainedModel in getattr(kind, "__bases__", ()):
            initialise_through(kind, lambda module: vars(module).pop(_SOURCE, module))
            kind.from_pretrained = _loading_whole(kind)
    recipe = Recipe.model_validate({"plan_overrides": plan_overrides, **other_keys})
    instructions = Instructions(namespace["__file__"], recipe, lambda model: _adopt(namespace, model))

    def parallelize(model: nn.Module, mesh: DeviceMesh, **options: Any) -> Any:
        """Takes a model of this file, or of transformers. For the latter it returns a new model."""
        check_setup(mesh, chosen := Options(**options))
        return split(model, mesh, instructions, chosen, from_first_rank=True)[0]

    def from_pretrained(path_or_id: str | os.PathLike[str], mesh: DeviceMesh, **options: Any) -> Any:
        chosen = Options(**{name: options.pop(name) for name in vars(Options()) if name in options})
        check_setup(mesh, chosen)
        return load_split(str(path_or_id), mesh, lambda _: instructions, chosen, options)

    return parallelize, from_pretrained


def _loading_whole(base: Any) -> Any:
    """transformers' `from_pretrained`, which would draw at random a weight that a replacement has renamed."""

    def from_pretrained(kind: Any, *args: Any, output_loading_info: bool = False, **kwargs: Any) -> Any:
        model, loaded = super(base, kind).from_pretrained(*args, output_loading_info=True, **kwargs)
        if loaded["missing_keys"]:
            weights = weights_of(model)
            for name in weights.tensors:
                if name in loaded["missing_keys"] and list(weights.stored_names(name)) != [name]:
                    raise ValueError(
                        f"{kind.__name__}.from_pretrained can't make {name} of the stored weights; "
                        "use the generated file's own from_pretrained(path_or_id, mesh)"
                    )
        return (model, loaded) if output_loading_info else model

    return classmethod(from_pretrained)


@torch.no_grad()
def _adopt(namespace: Mapping[str, Any], source: Any) -> Any:
    """The generated class's model, with the weights and settings of transformers' own."""
    kind = namespace.get(type(source).__name__)
    if kind is type(source):
        return source
    if getattr(kind, "__module__", None) != namespace["__name__"]:
        raise ValueError(f"model={type(source).__name__} is no class of {namespace['__file__']}")
    if hooked := hooked_modules(source):
        raise ValueError(
            f"{hooked[0]} has a hook, which the generated model would lack; "
            "register it on the model that parallelize returns"
        )
    with torch.device("meta"):
        model = kind(source.config)  # type: ignore[misc]
    weight_maps.require_a_weight_map(model)
    theirs, weights = source.state_dict(keep_vars=True), weights_of(model)
    known = {*weights.aliases, *(key for name in weights.tensors for key in weights.stored_names(name))}
    if known != theirs.keys():
        raise ValueError(
            f"model={type(source).__name__} is not as its class builds it: see {min(known ^ theirs.keys())}"
        )
    made: dict[Tensor, Tensor] = {}
    for name, empty in weights.tensors.items():
        stored = [theirs[each] for each in weights.stored_names(name)]
        if len(stored) == 1 and stored[0].shape == empty.shape:
            made[empty] = stored[0]
            continue
        if len({(each.requires_grad, each.dtype) for each in stored}) > 1:
            raise ValueError(f"the weights that {name} fuses differ in their dtypes, or in being frozen")
        values = stored[0].new_empty(empty.shape)
        for key, part in weights.parts(name, values):
            part.values.copy_(part.box.of(theirs[key]))
        made[empty] = (
            nn.Parameter(values, stored[0].requires_grad) if isinstance(empty, nn.Parameter) else values
        )
    for alias, origin in weights.aliases.items():
        if theirs[alias] is not theirs[origin]:
            raise ValueError(f"the config ties {alias} to {origin}, but the model has them apart")
    unsaved = dict(source.named_buffers(remove_duplicate=False))
    for name, empty in (
        *model.named_parameters(remove_duplicate=False),
        *model.named_buffers(remove_duplicate=False),
    ):
        owner, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(owner), leaf, made[empty] if empty in made else unsaved[name])
    if hasattr(source, "generation_config"):
        model.generation_config = source.generation_config
    for module in model.modules():
        vars(module).pop(_SOURCE, None)
    if source.is_gradient_checkpointing:
        model.activation_checkpointing_enable()
    export_as(model, source)
    return model.train(source.training)
