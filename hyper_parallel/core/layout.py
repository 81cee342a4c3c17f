"""How a tensor lies on a mesh, as a value that needs no process group."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch.distributed.tensor import Partial, Placement, Replicate, Shard

# Private, but the only way to say that a later mesh axis cuts first, as under `fully_shard` over tp.
from torch.distributed.tensor.placement_types import _StridedShard

from hyper_parallel.core.placements import PendingExtreme

__all__ = ["Layout"]

UNSPLIT = "None"
REDUCTIONS = ("sum", "avg", "max", "min")

Entry = str | tuple[str, ...]


def is_integer(value: Any) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)


@dataclass(frozen=True, init=False, repr=False)
class Layout:
    """A mesh or, once called with an entry for each dimension, a tensor on that mesh.

    `Layout((2, 4), ("dp", "tp"))("dp", "None")` splits rows over `dp`. Shards are cut as `torch.chunk` cuts.
    """

    mesh_shape: tuple[int, ...]
    alias_name: tuple[str, ...]
    partial: tuple[str | None, ...]
    _splits: tuple[tuple[str, ...], ...] | None
    # "tp" and ("tp",) are one layout.
    _entries: tuple[Entry, ...] = field(compare=False)

    def __init__(self, mesh_shape: Sequence[int], alias_name: Sequence[str]) -> None:
        _check_mesh(mesh_shape, alias_name)
        vars(self).update(
            mesh_shape=tuple(mesh_shape),
            alias_name=tuple(alias_name),
            partial=(None,) * len(mesh_shape),
            _splits=None,
            _entries=(),
        )

    def __call__(self, *alias_tensor_map: Entry) -> Layout:
        """A tensor's layout on this mesh, with nothing pending."""
        splits = tuple(self._axes_in(entry, alias_tensor_map) for entry in alias_tensor_map)
        used = [axis for axes in splits for axis in axes]
        for axis in used:
            if used.count(axis) > 1:
                raise ValueError(f"alias_tensor_map={alias_tensor_map!r} uses the axis {axis!r} twice")
        return self._replace(partial=(None,) * len(self.partial), _splits=splits, _entries=alias_tensor_map)

    @property
    def splits(self) -> tuple[tuple[str, ...], ...]:
        """For each dimension the axes that split it, outermost first."""
        if self._splits is None:
            raise ValueError(f"{self!r} describes only a mesh; call it with an entry for each dimension")
        return self._splits

    @property
    def ndim(self) -> int:
        return len(self.splits)

    @property
    def alias_tensor_map(self) -> tuple[Entry, ...] | None:
        """The entries as given; None for a bare mesh."""
        return None if self._splits is None else self._entries

    @property
    def tensor_map(self) -> tuple[int | tuple[int, ...], ...] | None:
        """The entries as integers, counted from the last mesh axis, with -1 for unsplit."""
        if self._splits is None:
            return None
        numbers = {UNSPLIT: -1} | {axis: number for number, axis in enumerate(reversed(self.alias_name))}
        return tuple(
            numbers[entry] if isinstance(entry, str) else tuple(numbers[axis] for axis in entry)
            for entry in self._entries
        )

    @property
    def pending(self) -> dict[str, str]:
        """The axes that have a reduction pending, each with its reduction."""
        return {axis: op for axis, op in zip(self.alias_name, self.partial, strict=True) if op}

    def is_partial(self) -> bool:
        return any(self.partial)

    def with_partial(self, axis: str, op: str) -> Layout:
        """A copy with the reduction `op` pending on `axis`."""
        position = self._position(axis)
        if op not in REDUCTIONS:
            raise ValueError(f"op={op!r} is not one of {REDUCTIONS}")
        if (dim := self.dim_split_by(axis)) is not None:
            raise ValueError(f"axis={axis!r} splits dimension {dim}, so no reduction can be pending on it")
        return self._replace(partial=(*self.partial[:position], op, *self.partial[position + 1 :]))

    def with_splits(self, splits: Sequence[tuple[str, ...]]) -> Layout:
        """Like a call, from the form that `splits` has."""
        return self(*(axes if len(axes) > 1 else axes[0] if axes else UNSPLIT for axes in splits))

    def dim_split_by(self, axis: str) -> int | None:
        self._position(axis)
        return next((dim for dim, axes in enumerate(self.splits) if axis in axes), None)

    def is_replicated_on(self, axis: str) -> bool:
        return self.dim_split_by(axis) is None and axis not in self.pending

    def has_mesh_of(self, other: Layout) -> bool:
        return (self.mesh_shape, self.alias_name) == (other.mesh_shape, other.alias_name)

    def shard_ranges(self, dim: int, size: int) -> list[range]:
        """The positions that each shard holds of a dimension with `size` of them, in order."""
        if not is_integer(dim) or not -self.ndim <= dim < self.ndim:
            raise ValueError(f"dim={dim!r} is no dimension of {self!r}")
        if not is_integer(size) or size < 0:
            raise ValueError(f"size={size!r} must be an integer of 0 or more")
        shards = [range(size)]
        for axis in self.splits[dim]:
            count = self.mesh_shape[self._position(axis)]
            shards = [piece for shard in shards for piece in _chunks(shard, count)]
        return shards

    def to_placements(self) -> tuple[Placement, ...]:
        """One DTensor placement for each mesh axis."""
        return tuple(self._placement(axis) for axis in self.alias_name)

    def from_placements(self, placements: Sequence[Placement], ndim: int) -> Layout:
        """The layout on this mesh of a DTensor with `ndim` dimensions."""
        if not is_integer(ndim) or ndim < 0:
            raise ValueError(f"ndim={ndim!r} must be an integer of 0 or more")
        if not isinstance(placements, Sequence) or len(placements) != len(self.alias_name):
            raise ValueError(f"placements={placements!r} must have one entry for each of {self.alias_name}")
        splits: list[list[str]] = [[] for _ in range(ndim)]
        pending = {}
        for axis, placement in reversed(list(zip(self.alias_name, placements, strict=True))):
            if isinstance(placement, Shard | _StridedShard) and -ndim <= placement.dim < ndim:
                axes = splits[placement.dim]
                factors = [self._size_of(axes[:count]) for count in range(len(axes) + 1)]
                factor = getattr(placement, "split_factor", 1)
                if factor not in factors:
                    raise ValueError(f"placements={placements!r}: no order of the axes gives {placement!r}")
                earliest = int(isinstance(placement, _StridedShard) and factors[1:2] == [1])
                axes.insert(factors.index(factor, earliest), axis)
            # Not torch's subclasses of Partial: those need more than a reduction to give their value.
            elif isinstance(placement, PendingExtreme) or (
                type(placement) is Partial and placement.reduce_op in REDUCTIONS
            ):
                pending[axis] = placement.reduce_op
            elif not isinstance(placement, Replicate):
                raise ValueError(f"placements={placements!r}: {placement!r} has no layout with ndim={ndim}")
        layout = self.with_splits([tuple(axes) for axes in splits])
        return layout._replace(partial=tuple(pending.get(axis) for axis in self.alias_name))

    def __repr__(self) -> str:
        mesh = f"Layout({self.mesh_shape}, {self.alias_name})"
        entries = "" if self._splits is None else f"({', '.join(map(repr, self._entries))})"
        return mesh + entries + "".join(f".with_partial{item}" for item in self.pending.items())

    def _placement(self, axis: str) -> Placement:
        dim = self.dim_split_by(axis)
        if dim is None:
            return Partial(self.pending[axis]) if axis in self.pending else Replicate()
        outer = self.splits[dim][: self.splits[dim].index(axis)]
        overtaking = [other for other in outer if self._position(other) > self._position(axis)]
        return _StridedShard(dim, split_factor=self._size_of(overtaking)) if overtaking else Shard(dim)

    def _axes_in(self, entry: Entry, entries: tuple[Entry, ...]) -> tuple[str, ...]:
        names = entry if isinstance(entry, tuple) and entry else (entry,)
        for name in names:
            if name != UNSPLIT and name not in self.alias_name:
                raise ValueError(
                    f"alias_tensor_map={entries!r}: {name!r} is neither an axis of {self.alias_name}, "
                    f"a tuple of them, nor the string {UNSPLIT!r}"
                )
        return tuple(str(name) for name in names if name != UNSPLIT)

    def _position(self, axis: str) -> int:
        if axis not in self.alias_name:
            raise ValueError(f"axis={axis!r} is not one of {self.alias_name}")
        return self.alias_name.index(axis)

    def _size_of(self, axes: Sequence[str]) -> int:
        return math.prod(self.mesh_shape[self._position(axis)] for axis in axes)

    def _replace(self, **fields: Any) -> Layout:
        changed = object.__new__(type(self))
        vars(changed).update(vars(self), **fields)
        return changed


def _chunks(positions: range, count: int) -> list[range]:
    length = -(-len(positions) // count)
    return [positions[number * length : (number + 1) * length] for number in range(count)]


def _check_mesh(mesh_shape: Any, alias_name: Any) -> None:
    sizes = mesh_shape if isinstance(mesh_shape, tuple | list) else ()
    if not sizes or not all(is_integer(size) and size > 0 for size in sizes):
        raise ValueError(f"mesh_shape={mesh_shape!r} must be a tuple of one or more integers above 0")
    if not isinstance(alias_name, tuple | list) or len(alias_name) != len(sizes):
        raise ValueError(f"alias_name={alias_name!r} must be a tuple with a name for each of {mesh_shape=}")
    for name in alias_name:
        if not isinstance(name, str) or name in ("", UNSPLIT):
            raise ValueError(f"alias_name={alias_name!r}: {name!r} can't name an axis")
        if alias_name.count(name) > 1:
            raise ValueError(f"alias_name={alias_name!r} has {name!r} twice")
