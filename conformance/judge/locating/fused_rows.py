"""Slips in fusing weights: the rows are stored in one order, and the port's code reads them in another."""

import functools
import math
from collections.abc import Iterator
from itertools import permutations
from typing import Any

import torch
from torch import Tensor, nn

from conformance.compare.shard_map import UNKNOWN
from conformance.judge.locating.origins import origins, ranks_of_stage
from conformance.judge.locating.port_names import plain_name
from conformance.judge.locating.slips import Slip, bias_of, short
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
        common = math.gcd(*map(len, parts))
        for groups in (count for count in range(len(stored), common + 1, len(stored)) if common % count == 0):
            for order in permutations(parts):
                read = [
                    row for group in range(groups) for part in order for row in _group(part, group, groups)
                ]
                if read == rows:
                    continue
                is_cut_whole = len(stored) > 1 and rows == [row for part in order for row in part]
                lines = functools.partial(_misreading, plain_name(local_name), stored, read, is_cut_whole)
                yield Slip(functools.partial(_as_read, weights, rows, read, False), lines)
                if all(bias_of(name) in weights for name, _ in rows):
                    yield Slip(functools.partial(_as_read, weights, rows, read, True), lines)


def _stored_rows(
    holdings: Holdings, mesh: Mesh, rank: int, local_name: str, matrices: dict[str, Tensor]
) -> list[Row]:
    """Empty unless the tensor is made of rows of `matrices`."""
    if (found := origins(holdings, mesh, rank, local_name)) is None or not set(
        found.names
    ) <= matrices.keys():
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


def _misreading(
    local_name: str, stored: dict[int, list[Row]], read: list[Row], is_cut_whole: bool
) -> list[str]:
    if is_cut_whole:
        where = "at its middle" if len(stored) == 2 else "into equal blocks"
        what = f"the fused {local_name} is cut {where}, but each rank needs its share of every part"
    else:
        what = f"the rows of the fused {local_name} are not in the order in which the port reads them"
    runs, uses = [], iter(read)
    for rank, rows in stored.items():
        # A run goes on while the places, the stored rows and the rows that they are taken for all do.
        by_offsets: dict[tuple[str, int, str, int], list[int]] = {}
        for place, (row, use) in enumerate(zip(rows, uses, strict=False)):
            if row != use:
                by_offsets.setdefault((row[0], row[1] - place, use[0], use[1] - place), []).append(place)
        for (name, offset, used_as, use_offset), places in by_offsets.items():
            start, stop = places[0], places[-1] + 1
            runs.append(
                f"on rank {rank}, rows {start}:{stop} hold {short(name)}[{start + offset}:{stop + offset}], "
                f"and are used as {short(used_as)}[{start + use_offset}:{stop + use_offset}]"
            )
    more = [f"and {len(runs) - _RUNS_SHOWN} more runs of rows"] if runs[_RUNS_SHOWN:] else []
    return [what, *runs[:_RUNS_SHOWN], *more]
