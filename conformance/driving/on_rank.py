"""A rank's side of a case: building the port, and reading its tensors."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Replicate

from conformance.cases import Case, PortSpec
from conformance.compare.shard_map import digit_count, read_numbers, write_digit
from conformance.families.reference import build_reference
from conformance.families.weights import weights_of
from conformance.findings import Failure
from conformance.ports.contract import Port
from conformance.ports.library import LibraryPort
from conformance.ports.loading import call_build, load_port


@dataclass
class Built:
    case: Case
    port: Port
    model: nn.Module

    @property
    def shard(self) -> int:
        return self.case.mesh.data_shard(dist.get_rank())


@dataclass
class LocalTensor:
    """`values` is None on the meta device. Ranks with the same `replica_key` declare the same values."""

    values: Tensor | None
    is_parameter: bool
    replica_key: tuple[int, ...] | None


_built: list[Built] = []


def built() -> Built:
    return _built[0]


def is_library(spec: PortSpec) -> bool:
    """Also imports the port."""
    return isinstance(load_port(spec), LibraryPort)


def build(case: Case) -> None:
    _built.clear()
    _built.append(Built(case, load_port(case.port), _port_of(case, build_reference(case.subject))))


def element_numbers(case: Case) -> dict[str, Tensor]:
    """For each local tensor, the numbers of the reference elements in it."""
    _built.clear()
    dtype = getattr(torch, case.subject.dtype)
    builds: list[dict[str, LocalTensor]] = []
    places = 1
    while len(builds) < places:
        marked = build_reference(case.subject)
        places = digit_count(sum(weight.numel() for weight in weights_of(marked).values()), dtype)
        write_digit(weights_of(marked), len(builds), dtype)
        builds.append(_local_tensors(_port_of(case, marked)))
    digits = {name: [local[name].values for local in builds] for name in builds[0]}
    return {
        name: read_numbers([digit for digit in marks if digit is not None], dtype)
        for name, marks in digits.items()
        if marks[0] is not None
    }


def local_tensors() -> dict[str, LocalTensor]:
    return _local_tensors(built().model)


def take_gradients() -> dict[str, Tensor | None]:
    """Laid out like the parameters, with pending sums done. Clears them for the next program."""
    gradients: dict[str, Tensor | None] = {}
    for name, parameter in _at_rest(built().model).named_parameters():
        gradient, parameter.grad = parameter.grad, None
        gradients[name] = None if gradient is None else _local_part(gradient, like=parameter)
    return gradients


def whole(tensor: Any) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def plain_copy(tensor: Tensor) -> Tensor:
    """Free of its graph, its subclass and the rest of its storage, so that it pickles small."""
    return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())


@functools.cache
def _device_mesh(axes: tuple[tuple[str, int], ...]) -> DeviceMesh:
    names, sizes = zip(*axes, strict=True)
    return init_device_mesh("cpu", sizes, mesh_dim_names=names)


def _port_of(case: Case, reference: nn.Module) -> nn.Module:
    # Each rank has a random state of its own, as under torchrun, and the same one in every run.
    torch.manual_seed(case.subject.seed * case.mesh.world_size + dist.get_rank())
    model = call_build(load_port(case.port), reference, _device_mesh(case.mesh.axes), dict(case.mesh.options))
    if not isinstance(model, nn.Module):
        message = f"the port returned {type(model).__name__}, not the parallel nn.Module"
        raise Failure("structure", case.port.as_typed, range(case.mesh.world_size), message)
    return model


def _at_rest(model: nn.Module) -> nn.Module:
    """After a forward pass, FSDP's root parameters stay unsharded."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
    return model


def _local_tensors(model: nn.Module) -> dict[str, LocalTensor]:
    tensors = {
        **dict(_at_rest(model).named_parameters()),
        **dict(model.named_buffers(remove_duplicate=False)),
    }
    return {
        name: LocalTensor(
            values=None if tensor.is_meta else _local_part(tensor, like=tensor),
            is_parameter=isinstance(tensor, nn.Parameter),
            replica_key=_replica_key(tensor),
        )
        for name, tensor in tensors.items()
    }


def _local_part(tensor: Tensor, like: Tensor) -> Tensor:
    tensor = tensor.detach()
    if isinstance(tensor, DTensor):
        wanted = like.placements if isinstance(like, DTensor) else tensor.placements
        placements = [Replicate() if placement.is_partial() else placement for placement in wanted]
        tensor = tensor.redistribute(placements=placements).to_local()
    return plain_copy(tensor.to_dense())


def _replica_key(tensor: Tensor) -> tuple[int, ...] | None:
    """The ranks that a DTensor's placements call copies of this one."""
    if not isinstance(tensor, DTensor) or (coordinate := tensor.device_mesh.get_coordinate()) is None:
        return None
    along = [
        slice(None) if placement.is_replicate() else at
        for placement, at in zip(tensor.placements, coordinate, strict=True)
    ]
    return tuple(tensor.device_mesh.mesh[tuple(along)].flatten().tolist())
