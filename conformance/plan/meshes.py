"""A case's mesh: its axes, and the options that add no ranks."""

import functools
import math
from dataclasses import dataclass, field

AXES = ("pp", "dp", "fsdp", "cp", "tp")
OPTIONS = ("ep", "sp", "encoder_cp")
MAX_WORLD_SIZE = 16


@dataclass(frozen=True)
class Mesh:
    axes: tuple[tuple[str, int], ...]
    options: tuple[tuple[str, int], ...]
    as_typed: str = field(compare=False)

    def __str__(self) -> str:
        return ",".join(f"{name}={int(size)}" for name, size in self.axes + self.options)

    @property
    def names(self) -> list[str]:
        """Of the axes and options that split something."""
        return [name for name, size in self.axes + self.options if size > 1 or name == "sp"]

    def size(self, *axes: str) -> int:
        return math.prod(size for axis, size in self.axes if axis in axes)

    @property
    def world_size(self) -> int:
        return self.size(*AXES)

    @property
    def data_shards(self) -> int:
        """How many different sets of rows the ranks get."""
        return self.size("dp", "fsdp")

    def data_shard(self, rank: int) -> int:
        return rank // self.size("cp", "tp") % self.data_shards

    def lines_along(self, axis: str) -> list[list[int]]:
        """The groups of ranks that differ only on `axis`."""
        stride, size = self.size(*AXES[AXES.index(axis) + 1 :]), self.size(axis)
        firsts = (rank for rank in range(self.world_size) if rank // stride % size == 0)
        return [list(range(first, first + size * stride, stride)) for first in firsts]

    def teamings(self, ranks: list[int]) -> list[list[list[int]]]:
        """For ranks that share rows, each way in which they may hold the parts of a sum."""
        tp, both = self.size("tp"), self.size("cp", "tp")
        along_tp, along_both = (
            [ranks[at : at + size] for at in range(0, len(ranks), size)] for size in (tp, both)
        )
        along_cp = [team[seat::tp] for team in along_both for seat in range(tp)]
        teamings = [along_tp, along_cp] + [along_both] * (1 < tp < both)
        return [teams for teams in teamings if len(teams[0]) > 1]


@functools.cache
def parse_mesh(text: str) -> Mesh:
    sizes: dict[str, int] = {}
    for entry in text.split(","):
        name, _, size = (part.strip() for part in entry.partition("="))
        if name not in AXES + OPTIONS:
            raise ValueError(
                f"{name!r} is not one of {', '.join(AXES + OPTIONS)}; write a mesh like tp=2,cp=2"
            )
        if name in sizes:
            raise ValueError(f"{name} is named twice")
        if name == "sp" and size not in ("0", "1"):
            raise ValueError("sp is 0 or 1; it cuts the sequence over the ranks of tp")
        if not size.isdecimal() or (int(size) < 1 and name != "sp"):
            raise ValueError(f"{name} needs a whole number above 0, as in {name}=2")
        sizes[name] = int(size)
    if [name for name, size in sizes.items() if size] == ["ep"]:
        sizes["fsdp"] = sizes["ep"]
    mesh = Mesh(
        axes=tuple((axis, sizes[axis]) for axis in AXES if axis in sizes),
        options=tuple((name, True if name == "sp" else sizes[name]) for name in OPTIONS if sizes.get(name)),
        as_typed="".join(text.split()),
    )
    if not mesh.axes:
        raise ValueError(f"it has none of the axes {', '.join(AXES)}")
    if mesh.world_size > MAX_WORLD_SIZE:
        raise ValueError(f"it needs {mesh.world_size} ranks, and the limit is {MAX_WORLD_SIZE}")
    for name, axes in (("ep", ("fsdp", "cp", "tp")), ("encoder_cp", ("cp", "tp"))):
        if mesh.size(*axes) % sizes.get(name, 1):
            raise ValueError(f"{name}={sizes[name]} does not divide {' x '.join(axes)} = {mesh.size(*axes)}")
    return mesh
