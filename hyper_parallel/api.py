"""The two ways to a parallel model."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import transformers
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from hyper_parallel.core.mesh import AXES
from hyper_parallel.distributed.assembly import Assembly
from hyper_parallel.distributed.checkpoint.shard_loading import open_empty
from hyper_parallel.distributed.checkpoint.together import on_each_rank
from hyper_parallel.distributed.options import Options
from hyper_parallel.distributed.state import state_of
from hyper_parallel.distributed.topology import Topology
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
    cp_ring: bool = False,
    pp_layers: Sequence[int] | None = None,
) -> Model:
    """Splits a transformers model over `mesh`, in place, and returns it. Every rank calls this.

    The weights are those of the mesh's first rank. `recipe` is a YAML file, by default the family's own.
    `validate` first runs each split module under the layout rules, and raises ValueError for a wrong recipe.
    `cp_ring` takes the ring even where cp divides the heads. `pp_layers` is each stage's number of layers.
    What the library can't run raises NotImplementedError.
    """
    options = Options(ep, sp, encoder_cp, validate, cp_ring, pp_layers)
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
    cp_ring: bool = False,
    pp_layers: Sequence[int] | None = None,
    **loading_options: Any,
) -> "transformers.PreTrainedModel":
    """Loads a transformers folder or hub id as a split model. Every rank calls this.

    A rank reads only its own shards. Where it can't (no safetensors, missing weights, `validate`), it loads
    the whole model first. Other keywords (`dtype`) go to transformers.
    """
    options = Options(ep, sp, encoder_cp, validate, cp_ring, pp_layers)
    _check_setup(mesh, options)
    topology = Topology(mesh)

    def gather(value: Any) -> list[Any]:
        return topology.gather(value, *AXES)

    config = on_each_rank(lambda: _config(path_or_id, loading_options), gather)
    recipe_path, model_class = _recipe_path(recipe, config), _model_class(config)
    if not validate:  # which runs the unsplit model
        empty = on_each_rank(
            lambda: open_empty(model_class, str(path_or_id), config, loading_options), gather
        )
        share = mesh.mesh.flatten().tolist().index(mesh.get_rank()), mesh.size()
        serves = on_each_rank(lambda: empty is not None and empty.ties_hold(*share), gather)
        if all(gather(serves)) and empty:
            _split(empty.model, mesh, recipe_path, options, from_first_rank=False)
            on_each_rank(lambda: empty.fill(topology.device), gather)
            return empty.model
    model, loaded = on_each_rank(
        lambda: model_class.from_pretrained(path_or_id, output_loading_info=True, **loading_options), gather
    )
    # Weights that the checkpoint lacks are drawn at random, differently on each rank.
    ranks_may_differ = bool(loaded["missing_keys"] or loaded["mismatched_keys"])
    return _split(model, mesh, recipe_path, options, from_first_rank=ranks_may_differ)


def _config(path_or_id: StrPath, loading_options: dict[str, Any]) -> Any:
    try:
        return transformers.AutoConfig.from_pretrained(path_or_id, **loading_options)
    except (OSError, ValueError) as error:
        raise ValueError(f"path_or_id={str(path_or_id)!r} is no model folder or hub id: {error}") from error


def _model_class(config: Any) -> Any:
    """The class that was saved, or else the family's language model."""
    for name in config.architectures or ():
        if getattr(getattr(transformers, name, None), "config_class", None) is type(config):
            return getattr(transformers, name)
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM
    return transformers.AutoModelForImageTextToText


def _check_setup(mesh: DeviceMesh, options: Options) -> None:
    if not isinstance(mesh, DeviceMesh) or not set(mesh.mesh_dim_names or [None]) <= set(AXES):
        raise ValueError(f"mesh={mesh!r} is no DeviceMesh with axes named from {AXES}; see build_mesh")
    options.check(Topology(mesh))


def _recipe_path(recipe: StrPath | None, config: Any) -> Path:
    if recipe is not None:
        return Path(recipe)
    recipes, family = builtin_recipes(), getattr(config, "model_type", None)
    if family not in recipes:
        raise NotImplementedError(
            f"no recipe for model_type {family!r}, only for {', '.join(recipes)}; pass your own as recipe="
        )
    return recipes[family]


def _split(model: Model, mesh: DeviceMesh, path: Path, options: Options, *, from_first_rank: bool) -> Model:
    state = state_of(model)
    if (state and state.topology.mesh.size() > 1) or any(
        isinstance(each, DTensor) for each in model.parameters()
    ):
        raise ValueError(f"model={type(model).__name__} is already parallel")
    recipe, assembly = load_recipe(path), Assembly(model, Topology(mesh), options)
    try:
        apply_recipe(model, assembly, recipe, options, from_first_rank=from_first_rank)
    except ValueError as error:
        raise ValueError(f"recipe={str(path)!r}: {error}") from error
    make_methods_collective(model)
    return model
