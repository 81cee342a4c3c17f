"""The user's mesh, and the meshes over the same ranks that parameters lie on."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from hyper_parallel.core.mesh import AXES

Value = TypeVar("Value")

# Ranks that differ on one of the first get other rows. Ranks that differ only on the second get the same.
DATA_AXES = ("dp", "fsdp")
MODEL_AXES = ("pp", "cp", "tp")


@dataclass(frozen=True)
class Topology:
    """Holds no process group, so that a model which keeps it can be copied.

    With `always_sharded`, `fully_shard` gets a mesh also where no axis asks for it, of one rank.
    """

    mesh: DeviceMesh
    always_sharded: bool = False

    @property
    def is_sharded(self) -> bool:
        """Whether `fully_shard` manages the dense weights."""
        return self.always_sharded or self.size("dp", "fsdp", "cp") > 1

    def size(self, *axes: str) -> int:
        return math.prod([size for axis, size in self._sizes.items() if axis in axes])

    def rank(self, axis: str) -> int:
        return self.mesh.get_local_rank(axis) if axis in self._sizes else 0

    def group(self, axis: str) -> ProcessGroup:
        return self.mesh.get_group(axis)

    def groups(self, *axes: str) -> Iterator[ProcessGroup]:
        """One collective on each in turn covers all ranks that differ only on `axes`."""
        return (self.group(axis) for axis in axes if self.size(axis) > 1)

    @property
    def device(self) -> torch.device:
        kind = self.mesh.device_type
        if kind == "cpu":
            return torch.device(kind)
        return torch.device(kind, torch.get_device_module(kind).current_device())

    def gather(self, value: Value, *axes: str) -> list[Value]:
        """The values of all ranks that differ only on `axes`."""
        values = [value]
        for group in self.groups(*reversed(axes)):
            gathered: list[Any] = [None] * group.size()
            dist.all_gather_object(gathered, values, group=group)
            values = [each for part in gathered for each in part]
        return values

    def take_from_first(self, tensor: Tensor, *axes: str) -> None:
        for group in self.groups(*axes):
            dist.broadcast(tensor, group=group, group_src=0)

    def dense_meshes(self) -> tuple[DeviceMesh | None, DeviceMesh | None]:
        """The mesh for `fully_shard`, which shards over cp too, and the tp mesh under it."""
        if not self.is_sharded:
            return None, self.mesh["tp"] if "tp" in self._sizes else None
        mesh = self._regrouped(self.size("fsdp", "cp"), "tp", self.size("tp"))
        return _data_part(mesh), mesh["tp"] if self.size("tp") > 1 else None

    def expert_meshes(self, ep: int) -> tuple[DeviceMesh | None, DeviceMesh]:
        """The mesh for `fully_shard` over the ranks with the same experts, and the one that deals them."""
        others = self.size("fsdp", "cp", "tp") // ep
        if others * self.size("dp") > 1 or self.always_sharded:
            mesh = self._regrouped(others, "ep", ep)
            return _data_part(mesh), mesh["ep"]
        whole_axes = [axis for axis in ("fsdp", "cp", "tp") if self.size(axis) == ep]
        return None, self.mesh[whole_axes[0]] if whole_axes else self._regrouped(1, "ep", ep)["ep"]

    def neighbours(self, count: int) -> DeviceMesh | None:
        """This rank's run of `count` among the cp x tp ranks. None for a rank on its own."""
        inner = "tp" if self.size("tp") > 1 else "cp"
        if count in (1, self.size(inner)):
            return self.mesh[inner] if count > 1 else None
        self._require_the_world_in_order()
        # A process group numbers its ranks in rising order, and so the runs would not nest.
        if (ranks := self.mesh.mesh.flatten().tolist()) != sorted(ranks):
            raise ValueError(f"mesh={self.mesh!r} must have its ranks in rising order; see build_mesh")
        sizes = (("others", self.mesh.size() // count), ("neighbours", count))
        return _reshaped(self.mesh, sizes, dist.group.WORLD)["neighbours"]

    @functools.cached_property
    def _sizes(self) -> dict[str, int]:
        return dict(zip(self.mesh.mesh_dim_names or (), self.mesh.shape, strict=True))

    def _regrouped(self, shards: int, inner_name: str, inner: int) -> DeviceMesh:
        sizes = {"pp": self.size("pp"), "dp": self.size("dp"), "fsdp": shards, inner_name: inner}
        sizes = {axis: size for axis, size in sizes.items() if size > 1 or axis == "fsdp"}
        if list(sizes.items()) == list(self._sizes.items()):
            return self.mesh
        self._require_the_world_in_order()
        return _reshaped(self.mesh, tuple(sizes.items()), dist.group.WORLD)

    def _require_the_world_in_order(self) -> None:
        split_axes = [axis for axis, size in self._sizes.items() if size > 1]
        if split_axes != sorted(split_axes, key=AXES.index):
            raise ValueError(f"mesh={self.mesh!r} must have its axes in the order {AXES}; see build_mesh")
        if self.mesh.size() != dist.get_world_size():
            raise ValueError(f"mesh={self.mesh!r} must span all {dist.get_world_size()} ranks")


def _data_part(mesh: DeviceMesh) -> DeviceMesh:
    return mesh[tuple(axis for axis in DATA_AXES if axis in (mesh.mesh_dim_names or ()))]


@functools.cache
def _reshaped(mesh: DeviceMesh, sizes: tuple[tuple[str, int], ...], world: Any) -> DeviceMesh:
    """Process groups are slow to make and never freed, so each world makes these once."""
    names, shape = zip(*sizes, strict=True)
    return DeviceMesh(mesh.device_type, mesh.mesh.reshape(shape), mesh_dim_names=names)
