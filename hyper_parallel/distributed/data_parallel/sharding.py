"""`dp`, `fsdp` and the parameters' share of `cp`, through `fully_shard`."""

from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, register_fsdp_forward_method
from torch.distributed.tensor import Shard

from hyper_parallel.distributed.common.anatomy import Anatomy
from hyper_parallel.distributed.common.hooks import keep_recording_outputs
from hyper_parallel.distributed.common.wrapping import Forward, wrap_forward
from hyper_parallel.distributed.data_parallel.policies import Sharder
from hyper_parallel.distributed.data_parallel.skipped_modules import SkippedModules
from hyper_parallel.distributed.weights.local_view import viewed_parameters

# Private to transformers. With it `generate` calls an encoder, and not the model around it.
_RUNS_THE_ENCODER = "_maybe_prepare_encoder_kwargs_for_generation"


@contextmanager
def allowing_empty_shards(
    model: nn.Module, only: Collection[tuple[nn.Module, str]] | None = None
) -> Iterator[None]:
    """`fully_shard` can't reduce the gradient of a gathered parameter that tp or ep left empty.

    So that one gets none. The parameter at rest, which the block makes, is empty too and takes its place.
    """
    empty = [
        (module, view, name)
        for module, view, name in viewed_parameters(model)
        if (only is None or (module, name) in only) and not getattr(module, name).to_local().numel()
    ]
    yield
    for module, view, name in empty:
        if getattr(module, name).device_mesh.ndim > 1:
            view.stand_ins[name] = getattr(module, name)


def shard_experts(sharder: Sharder, experts: nn.Module, mesh: DeviceMesh, *, all_have_some: bool) -> None:
    """`mesh` holds the ranks with the same experts."""
    shards = mesh.size(mesh.ndim - 1)

    def placement(parameter: nn.Parameter) -> Shard:
        # A rank may have fewer experts than there are shards, but only dimension 0 may be uneven or empty.
        return Shard(1 if all_have_some and parameter.ndim > 1 and parameter.shape[1] % shards == 0 else 0)

    wrap_forward(experts, _without_a_view)
    sharder.shard(experts, mesh, shard_placement_fn=placement)


def _without_a_view(forward: Forward, /, *args: Any, **kwargs: Any) -> Tensor:
    """A change in place to a view would drop the hook that gathers the weights for the backward pass."""
    return forward(*args, **kwargs).clone()


def shard_model(
    sharder: Sharder,
    model: nn.Module,
    anatomy: Anatomy,
    towers: Collection[nn.Module],
    mesh: DeviceMesh,
    dealt: Collection[nn.Module],
) -> None:
    """Each layer is gathered on its own. The parameters of the `dealt` modules are left as they are."""
    ignored = {parameter for module in dealt for parameter in module.parameters()}
    blocks = [block for tower in towers for block in _first_list_in(tower)]
    # transformers finds a decoder's hidden states by its class, which `fully_shard` would change.
    outer = [*anatomy.before, *anatomy.after] if model is anatomy.decoder else [model]
    units = [part for layer in anatomy.layers for part in (*_of_other_dtypes(layer), layer)]
    wide = [part for part in model.modules() if part in sharder.in_float32]
    for unit in (*wide, *units, *blocks, *towers, *outer):
        if next(unit.parameters(), None) is not None and not isinstance(unit, FSDPModule):
            sharder.shard(unit, mesh, ignored_params=ignored)


def shard_units(
    sharder: Sharder,
    model: Any,
    units: Collection[nn.Module],
    conditional: Collection[nn.Module],
    mesh: DeviceMesh,
    dealt: Collection[nn.Module],
) -> None:
    """For a model of any structure. Each of `units` is gathered on its own, and the rest with the model."""
    ignored = {parameter for module in dealt for parameter in module.parameters()}
    skippable = {part for module in conditional for part in module.modules()}
    done = {part for module in dealt for part in module.modules()}
    units = set(units)
    for unit in (module for module in reversed(list(model.modules())) if module in units or module is model):
        own = [part for part in unit.modules() if part not in done and list(part.parameters(recurse=False))]
        others = dict.fromkeys(
            [*(part for part in own if part in sharder.in_float32), *_of_other_dtypes(unit)]
        )
        apart = [part for part in others if part in own and part not in (unit, *skippable)]
        if owners := [part for part in own if part in skippable]:
            (skipped := SkippedModules(owners, mesh)).attach(unit)
            if unit is model:
                with suppress(NotImplementedError):  # it embeds no tokens
                    if isinstance(embedding := model.get_input_embeddings(), nn.Module):
                        skipped.join_backward_at(embedding)
        for part in (*apart, unit):
            sharder.shard(part, mesh, ignored_params=ignored)
        keep_recording_outputs(unit)
        done.update(unit.modules())
    if hasattr(model, _RUNS_THE_ENCODER):
        register_fsdp_forward_method(model, _RUNS_THE_ENCODER)


def _first_list_in(tower: nn.Module) -> Collection[nn.Module]:
    """Its blocks. Other parts run once for each image, so unequally often on the ranks."""
    lists = [list(child) for child in tower.children() if isinstance(child, nn.ModuleList)]
    return next(iter(lists), [])


def _of_other_dtypes(layer: nn.Module) -> list[nn.Module]:
    """A unit has one dtype, and some models keep their routers in float32."""
    sizes: Counter[torch.dtype] = Counter()
    for parameter in layer.parameters():
        sizes[parameter.dtype] += parameter.numel()
    return [
        part
        for part in layer.modules()
        if len(sizes) > 1
        and {each.dtype for each in part.parameters(recurse=False)} - {max(sizes, key=sizes.__getitem__)}
    ][::-1]
