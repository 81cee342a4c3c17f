"""The two ways to a parallel model."""

import os
from pathlib import Path
from typing import Any, TypeVar

import transformers
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from hyper_parallel.core.mesh import AXES
from hyper_parallel.distributed.whole_model import make_methods_collective
from hyper_parallel.models import builtin_recipes
from hyper_parallel.recipes.apply import apply_recipe
from hyper_parallel.recipes.loader import load_recipe

Model = TypeVar("Model", bound=nn.Module)
StrPath = str | os.PathLike[str]


def parallelize(
    model: Model,
    mesh: DeviceMesh,
    recipe: StrPath | None = None,
    *,
    ep: int = 1,
    sp: bool = False,
    encoder_cp: int = 1,
    validate: bool = False,
) -> Model:
    """Splits a transformers model over `mesh`, in place, and returns it. Every rank calls this.

    The weights are those of the mesh's first rank. `recipe` is a YAML file, by default the family's own.
    `validate` first runs each split module under the layout rules, and raises ValueError for a wrong recipe.
    What the library can't run raises NotImplementedError.
    """
    options = {"ep": ep, "sp": sp, "encoder_cp": encoder_cp, "validate": validate}
    _check_setup(mesh, options)
    return _split(
        model, mesh, _recipe_path(recipe, getattr(model, "config", None)), options, from_first_rank=True
    )


def from_pretrained(
    path_or_id: StrPath,
    mesh: DeviceMesh,
    recipe: StrPath | None = None,
    *,
    ep: int = 1,
    sp: bool = False,
    encoder_cp: int = 1,
    validate: bool = False,
    **loading_options: Any,
) -> "transformers.PreTrainedModel":
    """Loads a checkpoint on every rank and splits it. Other keywords (`dtype`) go to transformers."""
    options = {"ep": ep, "sp": sp, "encoder_cp": encoder_cp, "validate": validate}
    _check_setup(mesh, options)
    try:
        config = transformers.AutoConfig.from_pretrained(path_or_id, **loading_options)
    except (OSError, ValueError) as error:
        raise ValueError(f"path_or_id={str(path_or_id)!r} is no model folder or hub id: {error}") from error
    recipe_path = _recipe_path(recipe, config)
    model, loaded = _model_class(config).from_pretrained(
        path_or_id, output_loading_info=True, **loading_options
    )
    # Weights that the checkpoint lacks are drawn at random, differently on each rank.
    ranks_may_differ = bool(loaded["missing_keys"] or loaded["mismatched_keys"])
    return _split(model, mesh, recipe_path, options, from_first_rank=ranks_may_differ)


def _model_class(config: Any) -> Any:
    """The class that was saved, or else the family's language model."""
    for name in config.architectures or ():
        if getattr(getattr(transformers, name, None), "config_class", None) is type(config):
            return getattr(transformers, name)
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM
    return transformers.AutoModelForImageTextToText


def _check_setup(mesh: DeviceMesh, options: dict[str, Any]) -> None:
    if not isinstance(mesh, DeviceMesh) or not set(mesh.mesh_dim_names or [None]) <= set(AXES):
        raise ValueError(f"mesh={mesh!r} is no DeviceMesh with axes named from {AXES}; see build_mesh")
    for name in ("ep", "encoder_cp"):
        if not isinstance(options[name], int) or options[name] < 1:
            raise ValueError(f"{name}={options[name]!r} is not a whole number above 0")
    sizes = dict(zip(mesh.mesh_dim_names or (), mesh.shape, strict=True))
    sizes.update(ep=options["ep"], encoder_cp=options["encoder_cp"])
    unsupported = [f"{axis}={size}" for axis, size in sizes.items() if axis != "tp" and size > 1]
    unsupported += [f"sp={options['sp']}"] * bool(options["sp"])
    if unsupported:
        raise NotImplementedError(f"hyper_parallel has tensor parallelism only, not {', '.join(unsupported)}")


def _recipe_path(recipe: StrPath | None, config: Any) -> Path:
    if recipe is not None:
        return Path(recipe)
    recipes, family = builtin_recipes(), getattr(config, "model_type", None)
    if family not in recipes:
        raise NotImplementedError(
            f"no recipe for model_type {family!r}, only for {', '.join(recipes)}; pass your own as recipe="
        )
    return recipes[family]


def _split(
    model: Model, mesh: DeviceMesh, path: Path, options: dict[str, Any], *, from_first_rank: bool
) -> Model:
    if any(isinstance(parameter, DTensor) for parameter in model.parameters()):
        raise ValueError(f"model={type(model).__name__} is already parallel: it holds DTensors")
    recipe = load_recipe(path)
    if "tp" not in (mesh.mesh_dim_names or ()):  # a single rank
        return model.to(mesh.device_type)
    try:
        apply_recipe(model, mesh["tp"], recipe, options, from_first_rank=from_first_rank)
    except ValueError as error:
        raise ValueError(f"recipe={str(path)!r}: {error}") from error
    make_methods_collective(model)
    return model
