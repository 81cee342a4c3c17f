"""From a model, or from its files, to a split model."""

import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from hyper_parallel.autorecipe.inference import Inferred, infer_recipe
from hyper_parallel.autorecipe.notes import UnsplitWarning
from hyper_parallel.core.mesh import AXES
from hyper_parallel.distributed.checkpoint.rank_errors import on_each_rank
from hyper_parallel.distributed.checkpoint.shard_loading import open_empty
from hyper_parallel.distributed.common.options import Options
from hyper_parallel.distributed.common.plan import SplitPlan
from hyper_parallel.distributed.common.state import state_of
from hyper_parallel.distributed.common.topology import Topology
from hyper_parallel.distributed.order import STEPS
from hyper_parallel.models import recipe_for
from hyper_parallel.recipes.apply import apply_recipe
from hyper_parallel.recipes.loader import load_recipe
from hyper_parallel.recipes.schema import Recipe
from hyper_parallel.recipes.targets import only_rearranges


@dataclass(frozen=True)
class Instructions:
    """`title` names the recipe in errors. `convert` makes the model to split of transformers' own.

    `only_rearranges` holds for `convert`, in the sense of `module_replacement`. Without a `recipe`, one is
    inferred for the model and the mesh.
    """

    title: str
    recipe: Recipe | None
    convert: Callable[[Any], Any] = lambda model: model
    only_rearranges: bool = True

    @classmethod
    def of(cls, recipe: Any, config: Any) -> "Instructions":
        path = recipe_for(config) if recipe is None else Path(recipe).expanduser()
        return cls(str(path), load_recipe(path)) if path else cls("inferred", None)

    def without_ranks(self, model: nn.Module, sizes: Mapping[str, int]) -> "Instructions":
        """With a recipe, which this process infers if need be. `sizes` has the axes and options."""
        return replace(self, recipe=self.recipe or _announced(model, infer_recipe(model, sizes)))

    @property
    def run_on_meta(self) -> bool:
        entries = self.recipe.plan_overrides if self.recipe else ()
        targets = (entry.replace_module for entry in entries if entry.replace_module)
        return self.only_rearranges and all(map(only_rearranges, targets))


def check_setup(mesh: DeviceMesh, options: Options) -> None:
    if not isinstance(mesh, DeviceMesh) or not set(mesh.mesh_dim_names or [None]) <= set(AXES):
        raise ValueError(f"mesh={mesh!r} is no DeviceMesh with axes named from {AXES}; see build_mesh")
    options.check(Topology(mesh))


def split(
    model: nn.Module, mesh: DeviceMesh, instructions: Instructions, options: Options, *, from_first_rank: bool
) -> tuple[Any, SplitPlan]:
    """Takes any recipe and mesh. The plan says what was done; the model does not need it."""
    state = state_of(model)
    if (state and state.topology.mesh.size() > 1) or any(
        isinstance(each, DTensor) for each in model.parameters()
    ):
        raise ValueError(f"model={type(model).__name__} is already parallel")
    model = instructions.convert(model)
    with _naming_the_model_inside(model):
        topology = Topology(mesh, options.needs_fully_shard)
        plan = SplitPlan(model, topology, options, STEPS, from_first_rank=from_first_rank)
        recipe = instructions.recipe or _inferred_on_the_first_rank(model, plan.topology, options)
        try:
            apply_recipe(plan, recipe)
        except ValueError as error:
            raise ValueError(f"recipe={instructions.title!r}: {error}") from error
    return model, plan


def _inferred_on_the_first_rank(model: nn.Module, topology: Topology, options: Options) -> Recipe:
    """All ranks get its recipe, or its refusal."""

    def gather(value: Any) -> list[Any]:
        return topology.gather(value, *AXES)

    def infer() -> Inferred | None:
        is_first = not any(map(topology.rank, AXES))
        sizes = options.sizes(topology)
        if options.needs_fully_shard:  # as under dp, it must be proved that each unit can be gathered alone
            sizes["dp"] = max(sizes["dp"], 2)
        return infer_recipe(model, sizes, options.cp_ring) if is_first else None

    own = on_each_rank(infer, gather)
    first = gather(own)[0]
    return _announced(model, own) if own else first.recipe


def _announced(model: nn.Module, inferred: Inferred) -> Recipe:
    if inferred.notes:
        lines = "".join(f"\n  {note}" for note in inferred.notes)
        warnings.warn(
            f"In the recipe inferred for {type(model).__name__}:{lines}", UnsplitWarning, stacklevel=5
        )
    return inferred.recipe


@contextmanager
def _naming_the_model_inside(model: nn.Module) -> Iterator[None]:
    try:
        yield
    except (ValueError, NotImplementedError) as error:
        if hasattr(type(model), "get_base_model"):
            error.args = (
                f"{error}; {type(model).__name__} is peft's wrapper: "
                "split its get_base_model(), which changes in place, and go on using the wrapper",
            )
        raise


def load_split(
    path_or_id: str,
    mesh: DeviceMesh,
    instruct: Callable[[Any], Instructions],
    options: Options,
    loading_options: dict[str, Any],
) -> Any:
    """`instruct` gets the config."""
    topology, path_or_id = Topology(mesh), os.path.expanduser(path_or_id)  # noqa: PTH111  (maybe a hub id)

    def gather(value: Any) -> list[Any]:
        return topology.gather(value, *AXES)

    if options.mixed_precision and not {"dtype", "torch_dtype"} & loading_options.keys():
        loading_options = loading_options | {"dtype": "float32"}
    config = on_each_rank(lambda: _config(path_or_id, loading_options), gather)
    instructions, kind = instruct(config), model_class(config)
    if not options.validate and instructions.run_on_meta:  # validation runs the unsplit model
        empty = on_each_rank(lambda: open_empty(kind, path_or_id, config, loading_options), gather)
        share = mesh.mesh.flatten().tolist().index(mesh.get_rank()), mesh.size()
        serves = on_each_rank(lambda: empty is not None and empty.ties_hold(*share), gather)
        if all(gather(serves)) and empty:
            model, _ = split(empty.model, mesh, instructions, options, from_first_rank=False)
            home = torch.device("cpu") if options.cpu_offload else topology.device
            on_each_rank(lambda: replace(empty, model=model).fill(home), gather)
            return model

    model, loaded = on_each_rank(
        lambda: kind.from_pretrained(path_or_id, output_loading_info=True, **loading_options), gather
    )
    # What the checkpoint lacks, or a factory adds, is drawn at random, differently on each rank.
    may_differ = loaded["missing_keys"] or loaded["mismatched_keys"] or not instructions.run_on_meta
    return split(model, mesh, instructions, options, from_first_rank=bool(may_differ))[0]


def model_class(config: Any) -> Any:
    """The class that was saved, or else the family's language model."""
    for name in config.architectures or ():
        if getattr(getattr(transformers, name, None), "config_class", None) is type(config):
            return getattr(transformers, name)
    if config.is_encoder_decoder and type(config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForSeq2SeqLM
    has_own_code = "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or ())
    if has_own_code or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModel


def _config(path_or_id: str, loading_options: dict[str, Any]) -> Any:
    try:
        return transformers.AutoConfig.from_pretrained(path_or_id, **loading_options)
    except (OSError, ValueError) as error:
        raise ValueError(f"path_or_id={path_or_id!r} is no model folder or hub id: {error}") from error
