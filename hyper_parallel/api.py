"""The three ways to a parallel model."""

import os
from collections.abc import Sequence
from functools import partial
from typing import Any, TypeVar

import torch
import transformers
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from hyper_parallel.distributed.common.options import Options
from hyper_parallel.splitting import Instructions, build_split, check_setup, load_split, split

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
    mixed_precision: str | torch.dtype | None = None,
    cpu_offload: bool = False,
) -> Model:
    """Splits a transformers model over `mesh`, in place, and returns it. Every rank calls this.

    The weights are those of the mesh's first rank. `recipe` is a YAML file, by default the family's own.
    For a model of no family, one is inferred and proved; an UnsplitWarning names what it leaves whole.
    `validate` first runs each split module under the layout rules, and raises ValueError for a wrong recipe.
    `cp_ring` takes the ring even where cp divides the heads. `pp_layers` is each stage's number of layers.
    With `mixed_precision`, "bfloat16" or "float16", the model computes in that and trains float32 weights.
    `cpu_offload` keeps the shards and their gradients on the CPU.
    What the library can't run raises NotImplementedError.
    """
    options = Options(ep, sp, encoder_cp, validate, cp_ring, pp_layers, mixed_precision, cpu_offload)
    check_setup(mesh, options)
    instructions = Instructions.of(recipe, getattr(model, "config", None))
    return split(model, mesh, instructions, options, from_first_rank=True)[0]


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
    mixed_precision: str | torch.dtype | None = None,
    cpu_offload: bool = False,
    **loading_options: Any,
) -> "transformers.PreTrainedModel":
    """Loads a transformers folder or hub id as a split model. Every rank calls this.

    A rank reads only its own shards. Where it can't (no safetensors, missing weights, `validate`), it loads
    the whole model first. Other keywords (`dtype`) go to transformers.
    """
    options = Options(ep, sp, encoder_cp, validate, cp_ring, pp_layers, mixed_precision, cpu_offload)
    check_setup(mesh, options)
    return load_split(str(path_or_id), mesh, partial(Instructions.of, recipe), options, loading_options)


def from_config(
    config: "transformers.PreTrainedConfig | StrPath",
    mesh: DeviceMesh,
    recipe: StrPath | None = None,
    *,
    seed: int | None = None,
    ep: int = 1,
    sp: bool = False,
    encoder_cp: int = 1,
    validate: bool = False,
    cp_ring: bool = False,
    pp_layers: Sequence[int] | None = None,
    mixed_precision: str | torch.dtype | None = None,
    cpu_offload: bool = False,
    **building_options: Any,
) -> "transformers.PreTrainedModel":
    """Builds a split model with new weights, of a config or a folder's. Every rank calls this.

    One `seed` gives the same weights on any mesh. Without it, the first rank's generator draws one. A rank
    holds its shards and one whole module at a time. Other keywords (`dtype`) go to transformers.
    """
    options = Options(ep, sp, encoder_cp, validate, cp_ring, pp_layers, mixed_precision, cpu_offload)
    check_setup(mesh, options)
    return build_split(config, mesh, recipe, options, seed, building_options)
