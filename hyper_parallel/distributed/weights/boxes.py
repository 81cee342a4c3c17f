"""Where a rank's part of a tensor lies in the whole."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from hyper_parallel.core.cuts import chunk_ranges


@dataclass(frozen=True)
class Box:
    """A range along each dimension."""

    ranges: tuple[range, ...]

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Box":
        return cls(tuple(map(range, shape)))

    @property
    def offsets(self) -> tuple[int, ...]:
        return tuple(each.start for each in self.ranges)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.ranges))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def along(self, dim: int, kept: range) -> "Box":
        return Box((*self.ranges[:dim], kept, *self.ranges[dim + 1 :]))

    def transposed(self, first: int, second: int) -> "Box":
        return self.along(first, self.ranges[second]).along(second, self.ranges[first])

    def overlap(self, other: "Box") -> "Box":
        pairs = zip(self.ranges, other.ranges, strict=True)
        return Box(tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs))

    def within(self, outer: "Box") -> "Box":
        """Counted from the corner of `outer`."""
        pairs = zip(self.ranges, outer.offsets, strict=True)
        return Box(tuple(range(own.start - corner, own.stop - corner) for own, corner in pairs))

    def of(self, tensor: Tensor) -> Tensor:
        return tensor[tuple(slice(each.start, each.stop) for each in self.ranges)]

    def blocks(self, limit: int) -> Iterator["Box"]:
        """Parts of at most `limit` elements, cut along the outermost dimensions."""
        if self.size <= limit:
            yield from [self] if self.size else []
            return
        dim, cut = next((dim, each) for dim, each in enumerate(self.ranges) if len(each) > 1)
        step = max(limit // (self.size // len(cut)), 1)
        for start in range(0, len(cut), step):
            yield from self.along(dim, cut[start : start + step]).blocks(limit)


@dataclass(frozen=True)
class Part:
    """`values` are the `box` of a tensor of `shape`."""

    values: Tensor
    box: Box
    shape: tuple[int, ...]


# Each with the name of the stored tensor that it is a part of.
Parts = list[tuple[str, Part]]


def in_order(part: Part, order: Sequence[range]) -> Iterator[Part]:
    """The pieces of `part` at their right places, where its tensor holds the ranges of rows in `order`."""
    start = 0
    for rows in order:
        shared = part.box.overlap(part.box.along(0, range(start, start + len(rows))))
        if shared.size:
            kept = rows[shared.ranges[0].start - start : shared.ranges[0].stop - start]
            yield Part(shared.within(part.box).of(part.values), shared.along(0, kept), part.shape)
        start += len(rows)


def part_of(tensor: Tensor) -> Part:
    """What this rank holds. Writing to its values changes `tensor`."""
    tensor, box = tensor.detach(), Box.whole(tensor.shape)
    if not isinstance(tensor, DTensor):
        return Part(tensor, box, tuple(tensor.shape))
    mesh, local = tensor.device_mesh, tensor.to_local()
    placements: list[tuple[int, Any]] = list(enumerate(tensor.placements))
    # `fully_shard` comes first in the mesh but cuts last, and marks that with a private kind of placement.
    for axis, placement in sorted(placements, key=lambda each: hasattr(each[1], "split_factor")):
        if placement.is_partial():
            raise NotImplementedError(f"a tensor placed as {tensor.placements} has a reduction pending")
        if not placement.is_replicate():
            cut = box.ranges[placement.dim]
            own = chunk_ranges(len(cut), mesh.size(axis))[mesh.get_local_rank(axis)]
            box = box.along(placement.dim, cut[own.start : own.stop])
    if (box.size or local.numel()) and box.shape != local.shape:
        raise NotImplementedError(
            f"a tensor of shape {tuple(tensor.shape)} placed as {tensor.placements} has a shard of "
            f"shape {tuple(local.shape)}, not {box.shape}"
        )
    return Part(local, box, tuple(tensor.shape))
