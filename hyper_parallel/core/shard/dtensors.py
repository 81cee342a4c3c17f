"""Between DTensors and layouts."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from hyper_parallel.core.layout import Layout


def layout_of(value: Any) -> Layout | None:
    """A DTensor's layout, and None for anything else. Unnamed mesh axes are `axis0`, `axis1`, ..."""
    if not isinstance(value, DTensor):
        return None
    mesh = value.device_mesh
    names = mesh.mesh_dim_names or tuple(f"axis{number}" for number in range(mesh.ndim))
    return _layout(tuple(mesh.shape), tuple(names), value.placements, value.ndim)


def local_of(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def from_shard(local: Tensor, mesh: DeviceMesh, layout: Layout, shape: Sequence[int]) -> DTensor:
    """A contiguous DTensor. It takes the shape, which uneven shards don't tell."""
    stride = tuple(math.prod(max(size, 1) for size in shape[dim + 1 :]) for dim in range(len(shape)))
    return DTensor.from_local(
        local.contiguous(), mesh, placements_of(layout), shape=torch.Size(shape), stride=stride
    )


@functools.lru_cache(maxsize=4096)
def placements_of(layout: Layout) -> tuple[Placement, ...]:
    return layout.to_placements()


@functools.lru_cache(maxsize=4096)
def _layout(
    mesh_shape: tuple[int, ...], names: tuple[str, ...], placements: tuple[Placement, ...], ndim: int
) -> Layout:
    return Layout(mesh_shape, names).from_placements(placements, ndim)
