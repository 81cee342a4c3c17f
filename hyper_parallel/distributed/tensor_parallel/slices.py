"""What the style `sliced` gives each rank of a block. Needs no mesh."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from operator import attrgetter
from typing import NamedTuple

from torch import nn

from hyper_parallel.core.cuts import chunk_ranges
from hyper_parallel.distributed.tensor_parallel.blocks import Runs, parameters_at, part_of
from hyper_parallel.distributed.tensor_parallel.heads import HeadShare, deal_heads
from hyper_parallel.distributed.tensor_parallel.linears import input_width, is_linear, output_dim

Ranges = tuple[range, ...]


@dataclass(frozen=True)
class SlicedParts:
    """Between the inputs of the linears `inputs` and the output of `output`, a rank has only its own units.

    The units are `heads` (query and key), or else the input features of `output`. The lengths in `rows` are
    proportions. See the style's keys in docs/recipes.md.
    """

    inputs: Sequence[str]
    output: str
    heads: tuple[int, int] | None = None
    rows: Mapping[str, Runs] = field(default_factory=dict)
    dims: Mapping[str, int] = field(default_factory=dict)
    sizes: Mapping[str, str] = field(default_factory=dict)
    shared: Sequence[str] = ()
    across: Sequence[str] = ()
    head_inputs: Mapping[str, int] = field(default_factory=dict)


class Cut(NamedTuple):
    owner: nn.Module
    name: str
    dim: int
    length: int


class Slices:
    """Raises ValueError where `parts` doesn't fit `block`."""

    def __init__(self, block: nn.Module, parts: SlicedParts, ranks: int) -> None:
        self._block, self._parts = block, parts
        self.inputs = [linear_of(block, name) for name in parts.inputs]
        self.output = linear_of(block, parts.output)
        width = input_width(self.output)
        self.queries, self.keys = parts.heads or (width, width)
        if min(self.queries, self.keys) < 1 or self.queries % self.keys or width % self.queries:
            raise ValueError(
                f"heads={list(parts.heads or ())} don't fit the {width} inputs of {parts.output}"
            )
        if unknown := [name for name in (*parts.across, *parts.dims) if name not in parts.rows]:
            raise ValueError(f"{unknown[0]} needs an item in rows")
        self.shares = (
            deal_heads(self.queries, self.keys, ranks)
            if parts.heads
            else [HeadShare(own, (0,)) for own in chunk_ranges(width, ranks)]
        )

    def cuts(self, part: str) -> Iterator[Cut]:
        for owner, name in parameters_at(self._block, part):
            dim = self._parts.dims.get(part, output_dim(owner, name) if is_linear(owner) else 0)
            if not 0 <= dim < (weight := owner.get_parameter(name)).ndim:
                raise ValueError(f"{part} has no dimension {dim}")
            yield Cut(owner, name, dim, weight.shape[dim])

    def length(self, part: str) -> int:
        if len(lengths := {cut.length for cut in self.cuts(part)}) != 1:
            raise ValueError(f"the weights of {part} have no common number of rows")
        return lengths.pop()

    def rows(self, part: str, share: HeadShare) -> Ranges:
        runs, length = self._parts.rows[part], self.length(part)
        total = sum(weight for _, weight in runs)
        counts = {"query": self.queries, "key": self.keys, "all": 1}
        for kind, weight in runs:
            if weight * length % (total * counts[kind]):
                raise ValueError(
                    f"the {length} rows of {part} can't be dealt as {[list(run) for run in runs]}"
                )
        return own_rows([(kind, weight * length // total) for kind, weight in runs], counts, share)

    def columns(self, share: HeadShare) -> Ranges:
        return own_rows([("query", input_width(self.output))], {"query": self.queries}, share)

    def settings(self, share: HeadShare) -> dict[tuple[nn.Module, str], int]:
        """The attributes in `sizes`, by their owners, with this share's values."""
        queries, keys = Fraction(len(share.queries), self.queries), Fraction(len(share.keys), self.keys)
        found = {}
        for path, kind in self._parts.sizes.items():
            owner, _, name = path.rpartition(".")
            if kind in self._parts.rows:
                factor = Fraction(sum(map(len, self.rows(kind, share))), self.length(kind))
            elif kind in (factors := {"query": queries, "key": keys, "group": queries / keys}):
                factor = factors[kind]
            else:
                raise ValueError(f"{path} follows {kind!r}, which is not query, key, group or a part in rows")
            if not isinstance(getattr(part_of(self._block, owner, nn.Module), name, None), int):
                raise ValueError(f"it has no size {path!r}")
            if (value := attrgetter(path)(self._block) * factor).denominator != 1:
                raise ValueError(f"{path} can't be divided as its {kind} heads are")
            found[self._block.get_submodule(owner), name] = int(value)
        return found


def own_rows(runs: Runs, counts: Mapping[str, int], share: HeadShare) -> Ranges:
    """`runs` has true lengths, and `counts` the number of units of each kind. Neighbours are joined."""
    units = {"query": [share.queries], "key": [range(key, key + 1) for key in share.keys], "all": [range(1)]}
    rows: list[range] = []
    offset = 0
    for kind, length in runs:
        size = length // counts[kind]
        for own in units[kind]:
            start, stop = offset + own.start * size, offset + own.stop * size
            rows.append(range(rows.pop().start if rows and rows[-1].stop == start else start, stop))
        offset += length
    return tuple(rows)


def linear_of(block: nn.Module, name: str) -> nn.Module:
    part = part_of(block, name, nn.Module)
    return part if is_linear(part) else part_of(block, name, nn.Linear)
