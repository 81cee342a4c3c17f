"""A rank's side of a case: building the port, and keeping it between the judge's calls."""

import contextlib
import functools
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from conformance.families.reference import build_reference
from conformance.families.usage import CHECKPOINTED, FROZEN
from conformance.families.weights import cast_weights
from conformance.findings import Failure, Skip
from conformance.plan.cases import Case
from conformance.ports.contract import Port, hooks_of
from conformance.ports.loading import call_builder, load_port
from conformance.ranks import current_module, group
from conformance.reference.routing import Routing
from conformance.worker.module_names import (
    Names,
    names_for_places,
    own_names,
    reference_names,
    without_stand_ins,
)
from conformance.worker.module_watch import ModuleWatch


@dataclass
class Built:
    case: Case
    port: Port
    model: nn.Module
    names: Names
    is_offered: bool = False
    checks_run: tuple[str, ...] = ()

    @property
    def shard(self) -> int:
        return self.case.mesh.data_shard(dist.get_rank())


_built: list[Built] = []


def built() -> Built:
    return _built[0]


def build(case: Case) -> tuple[str, ...]:
    """Returns the checks that have run on the port, if it is the one that the last check offered."""
    if _built and built().is_offered and replace(built().case, check=case.check) == case:
        _built[0] = replace(built(), case=case, is_offered=False)
        return built().checks_run
    build_from(case, build_reference(case.subject))
    return ()


def build_from(case: Case, reference: nn.Module) -> None:
    forget()
    _built.append(port_of(case, reference))
    current_module.take_from(ModuleWatch(names_for_places(built().model, built().names)).current)


def offer(has_run: bool) -> None:
    """The cell's next check may take this port."""
    _built[0] = replace(built(), is_offered=True)
    if has_run:
        built().checks_run += (built().case.check,)


def forget() -> None:
    _built.clear()
    current_module.take_from(current_module.Place)


def port_of(case: Case, reference: Any) -> Built:
    torch.manual_seed(
        case.subject.seed * case.mesh.world_size + (0 if case.shares_a_seed else dist.get_rank())
    )
    if case.subject.has(CHECKPOINTED):
        reference.activation_checkpointing_enable()
    port, original = load_port(case.port), own_names(reference)
    if case.subject.has_master_weights:
        cast_weights(reference, torch.float32)
        if hasattr(reference, "config"):
            reference.config.dtype = torch.float32
    mesh = device_mesh(case.mesh.axes)
    options: dict[str, Any] = dict(case.mesh.options)
    if "optimizer_step" in hooks_of(port):
        options["optimizer"] = case.optimizer
    if "from_checkpoint" in hooks_of(port):
        if case.subject.has(FROZEN):
            raise Skip("the port is built from a folder, which doesn't say which weights are frozen")
        with shared_folder() as folder:
            reference.save_pretrained(folder)  # on the first rank only
            dist.barrier()
            model = call_builder(port.from_checkpoint, folder, mesh, options)
    else:
        model = call_builder(port.build, _on_device(reference), mesh, options)
    if not isinstance(model, nn.Module):
        message = f"the port returned {type(model).__name__}, not the parallel nn.Module"
        raise Failure("structure", case.port.as_typed, range(case.mesh.world_size), message)
    names = reference_names(model, original)
    return Built(case, port, model, without_stand_ins(names, original) if case.mesh.size("pp") > 1 else names)


def _on_device(reference: nn.Module) -> nn.Module:
    return reference if group.device().type == "cpu" else reference.to(group.device())


@contextlib.contextmanager
def shared_folder() -> Iterator[Path]:
    """The same empty folder on every rank."""
    with tempfile.TemporaryDirectory() as own:
        names = [own]
        dist.broadcast_object_list(names)
        yield Path(names[0])
        dist.barrier()


def following(routing: Routing | None) -> contextlib.AbstractContextManager[object]:
    """In float64 a right port meets no near-tie, and runs as it is."""
    dtype = getattr(torch, built().case.subject.dtype)
    return contextlib.nullcontext() if dtype == torch.float64 or routing is None else routing.following(dtype)


@functools.cache
def device_mesh(axes: tuple[tuple[str, int], ...]) -> DeviceMesh:
    names, sizes = zip(*axes, strict=True)
    return init_device_mesh(group.device().type, sizes, mesh_dim_names=names)
