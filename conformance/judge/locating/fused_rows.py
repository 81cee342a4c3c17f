"""Slips in fusing weights: the rows are stored in one order, and the port's code reads them in another."""

import functools
import math
from collections.abc import Iterator, Sequence
from itertools import groupby, permutations
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from conformance.compare.shard_map import UNKNOWN
from conformance.judge.locating.origins import origins, ranks_of_stage
from conformance.judge.locating.port_names import plain_name
from conformance.judge.locating.slips import QUERY_OR_KEY, Slip, bias_of, short
from conformance.judge.shard_maps import Holdings
from conformance.plan.meshes import Mesh

_RUNS_SHOWN = 4
# A row of a weight: its name, and its number there.
Row = tuple[str, int]


def misread_fusions(weights: dict[str, Tensor], holdings: Holdings, mesh: Mesh) -> Iterator[Slip]:
    """The port's code may expect the parts of a fused weight in any order, whole or group by group."""
    matrices = {name: weight for name, weight in weights.items() if weight.ndim == 2}
    holders = {each.local_name: each.rank for name in matrices for each in holdings.pieces[name]}
    for local_name, holder in holders.items():
        ranks = ranks_of_stage(mesh, holder)[: mesh.size("tp")]
        stored = {each: _stored_rows(holdings, mesh, each, local_name, matrices) for each in ranks}
        if all(own == stored[ranks[0]] for own in stored.values()):
            stored = {ranks[0]: stored[ranks[0]]}
        rows = [row for own in stored.values() for row in own]
        parts = _parts(holdings.reference, {name: len(matrices[name]) for name, _ in rows})
        if not 1 < len(parts) < 5 or sorted(rows) != sorted(row for part in parts for row in part):
            continue
        for read in (each for each in _layouts(parts, len(stored), holdings.reference) if each != rows):
            names = [name for name, _ in rows]
            is_cut_whole = len(stored) > 1 and len(list(groupby(names))) == len(set(names))
            lines = functools.partial(_misreading, plain_name(local_name), stored, read, is_cut_whole)
            yield Slip(functools.partial(_as_read, weights, rows, read, False), lines)
            if all(bias_of(name) in weights for name in names):
                yield Slip(functools.partial(_as_read, weights, rows, read, True), lines)


def _layouts(parts: list[list[Row]], ranks: int, reference: nn.Module) -> Iterator[list[Row]]:
    """The rows of all ranks, one after another."""
    size = getattr(reference.get_submodule(parts[0][0][0].rsplit(".", 2)[0]), "head_dim", 0)
    in_pairs = [_in_pairs(part, size) if size and QUERY_OR_KEY.search(part[0][0]) else part for part in parts]
    common = math.gcd(*map(len, parts))
    for own in [parts] if in_pairs == parts else [parts, in_pairs]:
        for groups in (count for count in range(ranks, common + 1, ranks) if common % count == 0):
            for order in permutations(own):
                yield [
                    row for group in range(groups) for part in order for row in _group(part, group, groups)
                ]


def _in_pairs(rows: list[Row], head_dim: int) -> list[Row]:
    """For a rotary embedding that turns neighbouring rows."""
    return sorted(rows, key=lambda row: (row[1] // head_dim, row[1] % max(1, head_dim // 2)))


def _stored_rows(
    holdings: Holdings, mesh: Mesh, rank: int, local_name: str, matrices: dict[str, Tensor]
) -> list[Row]:
    """Empty unless the tensor is made of rows of `matrices`."""
    found = origins(holdings, mesh, rank, local_name)
    if found is None or any(name not in matrices for name in found.names):
        return []
    rows: dict[int, Row] = {}
    for name in found.names:
        numbers = found.along(name, matrices[name].shape, 0)
        places = enumerate([] if numbers is None else numbers.tolist())
        rows |= {place: (name, number) for place, number in places if number != UNKNOWN}
    return [rows[place] for place in sorted(rows)]


def _parts(reference: nn.Module, lengths: dict[str, int]) -> list[list[Row]]:
    """A single weight may be fused in the reference itself."""
    parts = [[(name, row) for row in range(length)] for name, length in lengths.items()]
    if len(parts) != 1:
        return parts
    (rows,), (name,) = parts, lengths
    config: Any = getattr(reference.get_submodule(name.rsplit(".", 2)[0]), "config", None)
    if "qkv" in name and hasattr(config, "num_key_value_heads"):
        keys = (
            len(rows)
            * config.num_key_value_heads
            // (config.num_attention_heads + 2 * config.num_key_value_heads)
        )
        return [rows[: -2 * keys], rows[-2 * keys : -keys], rows[-keys:]]
    return [rows[: len(rows) // 2], rows[len(rows) // 2 :]] if "gate_up" in name else parts


def _group(part: list[Row], number: int, count: int) -> list[Row]:
    return part[number * len(part) // count : (number + 1) * len(part) // count]


def _as_read(
    weights: dict[str, Tensor], stored: list[Row], read: list[Row], with_biases: bool
) -> dict[str, Tensor]:
    source = dict(zip(read, stored, strict=True))
    found = {}
    for name in {name for name, _ in read}:
        rows = [source[name, number] for number in range(len(weights[name]))]
        found[name] = torch.stack([weights[other][number] for other, number in rows])
        if with_biases:
            found[bias_of(name)] = torch.stack([weights[bias_of(other)][number] for other, number in rows])
    return found


class _Misread(NamedTuple):
    """The row at `place` of a local tensor, and the one that it is taken for."""

    place: int
    held: Row
    used: Row


def _misreading(
    local_name: str, stored: dict[int, list[Row]], read: list[Row], is_cut_whole: bool
) -> list[str]:
    runs, uses, mix_ups = [], iter(read), set()
    for rank, rows in stored.items():
        pairs = (_Misread(place, *pair) for place, pair in enumerate(zip(rows, uses, strict=False)))
        for (name, used_as, is_right), run in groupby(
            pairs, lambda at: (at.held[0], at.used[0], at.held == at.used)
        ):
            if is_right:
                continue
            places, held, used = zip(*((at.place, at.held[1], at.used[1]) for at in run), strict=True)
            mix_ups.add((short(name), short(used_as), sorted(held) == sorted(used)))
            runs.append(
                f"on rank {rank}, rows {_span(places)} hold {short(name)}[{_span(held)}], "
                f"and are used as {short(used_as)}[{_span(used)}]"
            )
    if len(mix_ups) == 2 and all(name != used_as and is_whole for name, used_as, is_whole in mix_ups):
        what = f"{' and '.join(min(mix_ups)[:2])} are swapped in the fused {local_name}"
    elif is_cut_whole:
        where = "at its middle" if len(stored) == 2 else "into equal blocks"
        what = f"the fused {local_name} is cut {where}, but each rank needs its share of every part"
    else:
        what = f"the rows of the fused {local_name} are not in the order in which the port reads them"
    more = [f"and {len(runs) - _RUNS_SHOWN} more runs of rows"] if runs[_RUNS_SHOWN:] else []
    return [what, *runs[:_RUNS_SHOWN], *more]


def _span(numbers: Sequence[int]) -> str:
    return f"{min(numbers)}:{max(numbers) + 1}"
