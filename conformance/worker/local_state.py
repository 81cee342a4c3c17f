"""Reads a port's weights and gradients on its rank, in the reference's scale."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Placement, Replicate

from conformance.compare.shard_map import Numbering
from conformance.families.reference import build_reference
from conformance.families.weights import is_persistent, weights_of
from conformance.plan.cases import Case
from conformance.ports.contract import hooks_of
from conformance.ports.loading import load_port
from conformance.worker import on_rank
from conformance.worker.rows import malformed
from conformance.worker.tensors import plain_copy


@dataclass
class LocalTensor:
    """`values` is None on the meta device. Ranks with the same `replica_key` declare the same values."""

    values: Tensor | None
    replica_key: tuple[int, ...] | None
    rescaled: bool
    is_trainable: bool
    is_persistent: bool


def element_numbers(case: Case) -> dict[str, Tensor]:
    """For each local tensor, the numbers of the reference elements in it."""
    on_rank.forget()
    rescales = "rescaled_weights" in hooks_of(load_port(case.port))
    numbering = Numbering(getattr(torch, case.subject.dtype), rounded=rescales)
    builds: list[dict[str, LocalTensor]] = []
    places = 1
    while len(builds) < places:
        marked = build_reference(case.subject)
        places = numbering.digit_count(sum(weight.numel() for weight in weights_of(marked).values()))
        numbering.write_digit(weights_of(marked), len(builds))
        builds.append(local_tensors(on_rank.port_of(case, marked)))
    digits = {name: [local[name].values for local in builds] for name in builds[0]}
    return {
        name: numbering.read([digit for digit in marks if digit is not None])
        for name, marks in digits.items()
        if marks[0] is not None
    }


def local_tensors(built: on_rank.Built | None = None) -> dict[str, LocalTensor]:
    built = built or on_rank.built()
    model, factors = at_rest(built.model), built.port.rescaled_weights(built.model)
    tensors = {**_read(built, "weights"), **dict(model.named_buffers(remove_duplicate=False))}
    parameters = dict(model.named_parameters())
    found, transient = {}, _transient_buffers(model)
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise malformed("weights", f"the port's weights method gives no tensor for {name}")
        values = None if tensor.is_meta else _local_part(tensor, like=tensor)
        if values is not None and name in factors:
            values /= factors[name]
        is_trainable = parameters.get(name, tensor).requires_grad
        found[name] = LocalTensor(
            values, _replica_key(tensor), name in factors, is_trainable, name not in transient
        )
    return found


def take_gradients() -> dict[str, Tensor | None]:
    """Clears `.grad`, but not what an engine keeps."""
    gradients = read_gradients()
    for parameter in on_rank.built().model.parameters():
        parameter.grad = None
    return gradients


def read_gradients() -> dict[str, Tensor | None]:
    """Laid out like the weights, with pending sums done."""
    built = on_rank.built()
    factors = built.port.rescaled_weights(at_rest(built.model))
    weights, found = _read(built, "weights"), _read(built, "gradients")
    for name in found.keys() - weights.keys():
        raise malformed("gradients", f"the port gives a gradient for {name}, but no weight of that name")
    gradients: dict[str, Tensor | None] = dict.fromkeys(weights)
    is_read_by_the_port = bool({"weights", "gradients"} & hooks_of(built.port))
    for name, gradient in found.items():
        if gradient is None:
            continue
        if is_read_by_the_port and gradient.numel() != weights[name].numel():
            shapes = f"{tuple(gradient.shape)}, and the weight {tuple(weights[name].shape)}"
            raise malformed("gradients", f"the port's gradient for {name} has shape {shapes}")
        gradients[name] = _local_part(gradient, weights[name]) * factors.get(name, 1)
    return gradients


def _read(built: on_rank.Built, method: str) -> Mapping[str, Any]:
    if not isinstance(found := getattr(built.port, method)(built.model), Mapping):
        raise malformed(method, f"the port's {method} method returned {type(found).__name__}, not a dict")
    return found


def _transient_buffers(model: nn.Module) -> set[str]:
    return {
        f"{owner}.{name}".lstrip(".")
        for owner, module in model.named_modules(remove_duplicate=False)
        for name, _ in module.named_buffers(recurse=False, remove_duplicate=False)
        if not is_persistent(module, name)
    }


def at_rest(model: nn.Module) -> nn.Module:
    """After a forward pass, FSDP's root parameters stay unsharded."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
    return model


@torch.no_grad()
def _local_part(tensor: Tensor, like: Tensor) -> Tensor:
    if isinstance(tensor, DTensor):
        wanted = like.placements if isinstance(like, DTensor) else tensor.placements
        placements = [Replicate() if placement.is_partial() else placement for placement in wanted]
        # On several axes, equal placements may still cut in different orders.
        is_in_place = len(placements) == 1 and tuple(placements) == tensor.placements
        tensor = (tensor if is_in_place else tensor.redistribute(placements=placements)).to_local()
    return plain_copy(tensor)


def _replica_key(tensor: Tensor) -> tuple[int, ...] | None:
    """The ranks that a DTensor's placements call copies of this one."""
    return _replicas(tensor.device_mesh, tuple(tensor.placements)) if isinstance(tensor, DTensor) else None


@functools.lru_cache(maxsize=16)
def _replicas(mesh: DeviceMesh, placements: tuple[Placement, ...]) -> tuple[int, ...] | None:
    if (coordinate := mesh.get_coordinate()) is None:
        return None
    along = [
        slice(None) if placement.is_replicate() else at
        for placement, at in zip(placements, coordinate, strict=True)
    ]
    return tuple(mesh.mesh[tuple(along)].flatten().tolist())
