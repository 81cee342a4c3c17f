"""From a model, its files or its config to a split model."""

import copy
import os
import warnings
from collections.abc import Callable, Mapping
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
from hyper_parallel.distributed.adapters.steps import SplitAdapters, adapters_set_aside
from hyper_parallel.distributed.checkpoint.initialising import Initialiser
from hyper_parallel.distributed.checkpoint.quantized import require_plain_weights
from hyper_parallel.distributed.checkpoint.rank_errors import on_each_rank
from hyper_parallel.distributed.checkpoint.shard_loading import Pretrained, fill
from hyper_parallel.distributed.checkpoint.transformers_internals import build_empty, compute_unsaved_buffers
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
    require_plain_weights(model)
    topology = Topology(mesh, options.needs_fully_shard)
    with adapters_set_aside(model, topology) as aside:
        inner = instructions.convert(aside.model)
        plan = SplitPlan(inner, topology, options, STEPS, from_first_rank=from_first_rank)
        plan.step(SplitAdapters).slots = aside.slots
        recipe = instructions.recipe or _inferred_on_the_first_rank(inner, topology, options)
        try:
            apply_recipe(plan, recipe)
        except ValueError as error:
            raise ValueError(f"recipe={instructions.title!r}: {error}") from error
    return inner if model is aside.model else model, plan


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

    loading_options = _with_a_dtype(loading_options, options)
    config = on_each_rank(lambda: _config(path_or_id, loading_options), gather)
    instructions, kind = instruct(config), model_class(config)
    files = on_each_rank(lambda: Pretrained(kind, path_or_id, config, loading_options), gather)
    if not options.validate and instructions.run_on_meta:  # validation runs the unsplit model
        empty = on_each_rank(files.empty, gather)
        share = mesh.mesh.flatten().tolist().index(mesh.get_rank()), mesh.size()
        serves = on_each_rank(lambda: empty is not None and empty.ties_hold(*share), gather)
        if all(gather(serves)) and empty:
            model, _ = split(empty.model, mesh, instructions, options, from_first_rank=False)
            on_each_rank(lambda: fill(model, empty.sources, topology.device, options.cpu_offload), gather)
            return model

    model, loaded = on_each_rank(files.whole, gather)
    # What the checkpoint lacks, or a factory adds, is drawn at random, differently on each rank.
    may_differ = loaded["missing_keys"] or loaded["mismatched_keys"] or not instructions.run_on_meta
    return split(model, mesh, instructions, options, from_first_rank=bool(may_differ))[0]


def build_split(
    config: Any,
    mesh: DeviceMesh,
    recipe: Any,
    options: Options,
    seed: int | None,
    building_options: dict[str, Any],
) -> Any:
    """`config` is transformers' object, or where to find it. The first rank's seed counts."""
    topology, building_options = Topology(mesh), _with_a_dtype(building_options, options)

    def gather(value: Any) -> list[Any]:
        return topology.gather(value, *AXES)

    if isinstance(config, str | os.PathLike):
        place = os.path.expanduser(config)  # noqa: PTH111  (maybe a hub id)
        trust = {name: value for name, value in building_options.items() if name == "trust_remote_code"}
        config = on_each_rank(lambda: _config(place, trust), gather)
    if not isinstance(config, transformers.PreTrainedConfig):
        raise ValueError(f"config={type(config).__name__} is no transformers config, model folder or hub id")
    if seed is not None and not isinstance(seed, int):
        raise ValueError(f"seed={seed!r} is no whole number")
    seed = gather(int(torch.randint(2**62, (), device="cpu")) if seed is None else seed)[0]
    instructions, kind = Instructions.of(recipe, config), model_class(config)

    def build(**changes: Any) -> Any:
        vars(own := copy.deepcopy(config)).pop("quantization_config", None)
        return build_empty(kind, own, **building_options | changes)

    model, sources = build(), Initialiser(build(dtype=torch.float32), seed).sources()
    compute_unsaved_buffers(model)
    if options.validate or not instructions.run_on_meta:  # both need the unsplit model's values
        on_each_rank(lambda: fill(model, sources, torch.device("cpu"), offload=False), gather)
        return split(model, mesh, instructions, options, from_first_rank=True)[0]
    model, _ = split(model, mesh, instructions, options, from_first_rank=False)
    on_each_rank(lambda: fill(model, sources, topology.device, options.cpu_offload), gather)
    return model


def _with_a_dtype(keywords: dict[str, Any], options: Options) -> dict[str, Any]:
    """Master weights are float32, whatever the config says."""
    is_open = options.mixed_precision and not {"dtype", "torch_dtype"} & keywords.keys()
    return keywords | {"dtype": "float32"} if is_open else keywords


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
