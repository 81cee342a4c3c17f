"""What a rule knows of a tensor argument."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from hyper_parallel.core.layout import Layout, is_integer
from hyper_parallel.core.shard.arguments import instances_in
from hyper_parallel.core.shard.errors import LayoutError


@dataclass(frozen=True)
class Operand:
    """`shape` is the whole tensor's, and `coordinate` this rank's place in the mesh.

    Verdicts must not depend on the coordinate. Only the work that a rank does may.
    """

    layout: Layout
    shape: tuple[int, ...]
    dtype: torch.dtype
    coordinate: tuple[int, ...]
    name: str = "input"

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def dim(self, dim: Any) -> int:
        return normalize_dim(dim, self.ndim)

    def dims(self, dims: Any) -> set[int]:
        """From one, several, or None. To torch's reductions, an empty list means all of them too."""
        listed = dims if isinstance(dims, tuple | list) else [] if dims is None else [dims]
        return {self.dim(dim) for dim in listed} or set(range(self.ndim))

    def axes_on(self, dim: int) -> tuple[str, ...]:
        return self.layout.splits[dim] if self.ndim else ()

    def shards(self, dim: int) -> list[range]:
        return self.layout.shard_ranges(dim, self.shape[dim])

    def own_range(self, dim: int) -> range:
        number = 0
        for axis in self.axes_on(dim):
            position = self.layout.alias_name.index(axis)
            number = number * self.layout.mesh_shape[position] + self.coordinate[position]
        return self.shards(dim)[number]

    def own_shape_of(self, layout: Layout, shape: Sequence[int]) -> tuple[int, ...]:
        """This rank's part of another tensor."""
        other = replace(self, layout=layout, shape=tuple(shape))
        return tuple(len(other.own_range(dim)) for dim in range(other.ndim))

    def without_values(self) -> "Operand":
        """For an op that reads only the shape, so that nothing pending matters."""
        return replace(self, layout=self.layout.with_splits(self.layout.splits))

    def meta(self) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="meta")


operands_in: Callable[[Any], Iterator[Operand]] = functools.partial(instances_in, Operand)


def normalize_dim(dim: Any, ndim: int) -> int:
    """As in torch, a tensor with no dimensions takes 0 and -1."""
    count = max(ndim, 1)
    if not is_integer(dim):
        raise LayoutError(f"dim={dim!r} is no integer")
    if not -count <= dim < count:
        raise LayoutError(f"dim={dim} is out of range for {ndim} dimensions")
    return dim % count
