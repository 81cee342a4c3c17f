"""Parameters are DTensors at rest. While its module runs, each shows as a plain local tensor."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard, distribute_tensor
from torch.utils.hooks import RemovableHandle


@dataclass(frozen=True)
class Use:
    """How a parameter lies on the tp ranks, and what this rank computes with."""

    placement: Placement = Replicate()  # noqa: RUF009  (placements are immutable)
    # Each rank uses its replica for other work, so the gradients are parts of a sum.
    partial_gradient: bool = False
    # The dimension, and the ranges along it, that this rank takes from its replica.
    dim: int = 0
    ranges: tuple[range, ...] | None = None

    def local(self, parameter: DTensor) -> Tensor:
        local = parameter.to_local(grad_placements=[Partial()] if self.partial_gradient else None)
        if self.ranges is None:
            return local
        pieces = [local.narrow(self.dim, piece.start, len(piece)) for piece in self.ranges]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, self.dim)


WHOLE = Use()
SHARED_WORK = Use(partial_gradient=True)

# By the owning module and the parameter's name in it.
Uses = dict[tuple[nn.Module, str], Use]


def chunk_ranges(length: int, count: int) -> list[range]:
    """Each rank's part under `Shard`: as `torch.chunk` cuts, with empty parts for the ranks left over."""
    size = -(-length // count)
    return [range(min(rank * size, length), min((rank + 1) * size, length)) for rank in range(count)]


def split_use(dim: int, length: int, ranges_by_rank: list[tuple[range, ...]], rank: int) -> Use:
    """Sharded where `Shard` can say these ranges. Otherwise replicated at rest and cut when used."""
    if ranges_by_rank == [(chunk,) for chunk in chunk_ranges(length, len(ranges_by_rank))]:
        return Use(Shard(dim))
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


def distribute_state(model: nn.Module, mesh: DeviceMesh, uses: Uses, *, from_first_rank: bool) -> None:
    """Makes every parameter a DTensor, keeping ties, and moves the buffers to the mesh's device."""
    # By id, so that each whole tensor is freed as soon as it is cut.
    distributed: dict[int, nn.Parameter] = {}
    originals = {(module, name): id(parameter) for module, name, parameter in _own_parameters(model)}
    for (module, name), original in originals.items():
        use = uses.get((module, name), WHOLE)
        if original not in distributed:
            whole = module.get_parameter(name)
            shards = distribute_tensor(
                whole.detach(), mesh, [use.placement], src_data_rank=0 if from_first_rank else None
            )
            parameter = nn.Parameter(shards)
            parameter.requires_grad = whole.requires_grad
            distributed[original] = parameter
        setattr(module, name, distributed[original])
    for module in model.modules():
        if own := {
            name: uses.get((module, name), WHOLE) for name, _ in module.named_parameters(recurse=False)
        }:
            view = _LocalView(own)
            module.register_forward_pre_hook(view.show, prepend=True)
            module.register_forward_hook(view.hide, always_call=True)
    _place_buffers(model, mesh, from_first_rank)


@contextmanager
def shadowed(module: nn.Module, attributes: Mapping[str, Any]) -> Iterator[None]:
    """Shows other values under the names of a module's parameters or children, without replacing them."""
    vars(module).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del vars(module)[name]


class _LocalView:
    """nn.Module looks a parameter up only when the instance has no attribute of its name."""

    def __init__(self, uses: dict[str, Use]) -> None:
        self._uses = uses
        self._sum_hooks: dict[str, RemovableHandle] = {}

    def show(self, module: nn.Module, args: Any) -> None:
        self.hide(module)  # an interrupted call skips its hooks
        for name, use in self._uses.items():
            # Anew for each call, because `module.to` and `deepcopy` drop a parameter's hooks.
            if use.partial_gradient and torch.is_grad_enabled() and getattr(module, name).requires_grad:
                if name in self._sum_hooks:
                    self._sum_hooks[name].remove()
                self._sum_hooks[name] = getattr(module, name).register_hook(_sum_if_partial)
        vars(module).update({name: use.local(getattr(module, name)) for name, use in self._uses.items()})

    def hide(self, module: nn.Module, *_: Any) -> None:
        for name in self._uses:
            vars(module).pop(name, None)


def _own_parameters(model: nn.Module) -> Iterator[tuple[nn.Module, str, nn.Parameter]]:
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            yield module, name, parameter


def _sum_if_partial(gradient: DTensor) -> DTensor:
    """Runs once a backward pass, however often the parameter was used."""
    return gradient.redistribute(placements=[Replicate()])


def _place_buffers(model: nn.Module, mesh: DeviceMesh, from_first_rank: bool) -> None:
    placed: dict[Tensor, Tensor] = {}
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            if buffer.is_meta:
                continue
            if buffer not in placed:
                placed[buffer] = buffer.to(mesh.device_type).contiguous()
                if from_first_rank:
                    dist.broadcast(placed[buffer], group=mesh.get_group(), group_src=0)
            setattr(module, name, placed[buffer])
