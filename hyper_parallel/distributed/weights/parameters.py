"""Turns a model's parameters into DTensors, as their uses say."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Shard

from hyper_parallel.core.cuts import chunk_ranges, chunk_sizes
from hyper_parallel.core.shard.dtensors import with_shard
from hyper_parallel.distributed.weights.local_view import LocalView, Use

WHOLE = Use()
SHARED_WORK = Use(partial_gradient=True)

# By the owning module and the parameter's name in it.
Uses = dict[tuple[nn.Module, str], Use]


def local_part(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def whole_of(tensor: Tensor) -> Tensor:
    """Without a gradient. Every rank that has a shard calls this, also where the shards rest on the CPU."""
    shards: Any = tensor.detach()
    return shards.to(shards.device_mesh.device_type).full_tensor() if isinstance(tensor, DTensor) else shards


def split_use(dim: int, length: int, ranges_by_rank: list[tuple[range, ...]], rank: int) -> Use:
    """Sharded where `Shard` can say these ranges, maybe reordered. Else replicated, and cut when used."""
    if ranges_by_rank == [(chunk,) for chunk in chunk_ranges(length, len(ranges_by_rank))]:
        return Use(Shard(dim))
    order = tuple(rows for own in ranges_by_rank for rows in own)
    by_start = sorted(order, key=lambda rows: rows.start)
    has_each_once = [0, *(rows.stop for rows in by_start)] == [*(rows.start for rows in by_start), length]
    sizes = [sum(map(len, own)) for own in ranges_by_rank]
    if dim == 0 and has_each_once and by_start != list(order) and sizes == chunk_sizes(length, len(sizes)):
        return Use(Shard(0), order=order)
    return Use(partial_gradient=True, dim=dim, ranges=ranges_by_rank[rank])


def check_ties(model: nn.Module, uses: Uses) -> None:
    first_seen: dict[Tensor, tuple[str, Placement]] = {}
    for module_name, module in model.named_modules():
        for name, parameter in module.named_parameters(recurse=False):
            fqn, placement = f"{module_name}.{name}", uses.get((module, name), WHOLE).placement
            other_fqn, other_placement = first_seen.setdefault(parameter, (fqn, placement))
            if placement != other_placement:
                raise ValueError(
                    f"{other_fqn} and {fqn} are tied, but the recipe places them as {other_placement!r} "
                    f"and {placement!r}; split both or neither"
                )


def distribute_state(
    model: nn.Module,
    mesh: DeviceMesh | None,
    uses: Uses,
    device: torch.device,
    readers: Mapping[nn.Module, list[nn.Module]],
    plain: Collection[tuple[nn.Module, str]] = (),
) -> None:
    """Keeps each rank's part of every parameter, and ties. Those `plain`, or without a mesh, stay plain.

    Buffers go to `device`. The parts stay where they are, since `fully_shard` may cut them further.
    """
    # By id, so that each whole tensor is freed as soon as it is cut.
    distributed: dict[int, nn.Parameter] = {}
    originals = {(module, name): id(parameter) for module, name, parameter in _own_parameters(model)}
    for (module, name), original in originals.items():
        use = uses.get((module, name), WHOLE)
        if original not in distributed:
            whole = module.get_parameter(name)
            over = None if (module, name) in plain else use.mesh or mesh
            part = _own_part(use.at_rest(whole.detach()), over, use.placement)
            distributed[original] = nn.Parameter(part, requires_grad=whole.requires_grad)
        setattr(module, name, distributed[original])
    # transformers hands a 1-D convolution's weights to a kernel, and never calls the module.
    parents: dict[nn.Module, nn.Module] = {
        part: owner for owner in model.modules() for part in owner.children() if isinstance(part, nn.Conv1d)
    }
    for module in model.modules():
        if own := {
            name: uses.get((module, name), WHOLE)
            for name, parameter in module.named_parameters(recurse=False)
            if isinstance(parameter, DTensor)
        }:
            LocalView(own).attach(module, readers.get(module) or [parents.get(module, module)])
    _place_buffers(model, device)


def _own_part(whole: Tensor, mesh: DeviceMesh | None, placement: Placement) -> Tensor:
    part = whole
    if mesh and isinstance(placement, Shard):
        own = chunk_ranges(whole.shape[placement.dim], mesh.size())[mesh.get_local_rank()]
        part = whole.narrow(placement.dim, own.start, len(own))
    part = part.to(whole.device, copy=part is not whole).contiguous()
    if mesh is None:
        return part
    strides = torch.empty(whole.shape, device="meta").stride()
    # `from_local` would move anything but a meta tensor to the mesh's device.
    like = DTensor.from_local(part.to("meta"), mesh, [placement], shape=whole.shape, stride=strides)
    return with_shard(like, part, like.placements)


@contextmanager
def shadowed(module: nn.Module, attributes: Mapping[str, Any]) -> Iterator[None]:
    """Shows other values under the names of a module's parameters or children, without replacing them."""
    earlier = {name: vars(module)[name] for name in attributes if name in vars(module)}
    vars(module).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del vars(module)[name]
        vars(module).update(earlier)


def _own_parameters(model: nn.Module) -> Iterator[tuple[nn.Module, str, nn.Parameter]]:
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            yield module, name, parameter


def _place_buffers(model: nn.Module, device: torch.device) -> None:
    placed: dict[Tensor, Tensor] = {}
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            if not buffer.is_meta:
                if buffer not in placed:
                    placed[buffer] = buffer.to(device)
                setattr(module, name, placed[buffer])
