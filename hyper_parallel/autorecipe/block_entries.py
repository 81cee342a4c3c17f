"""A traced block as an entry of a recipe, for the small copy and for the model itself."""

import math
from dataclasses import asdict, replace
from typing import Any

from torch import nn

from hyper_parallel.autorecipe.small_copy import Unproved
from hyper_parallel.autorecipe.tracing import Call
from hyper_parallel.distributed.tensor_parallel.blocks import Runs, attention_parts, parameters_at
from hyper_parallel.distributed.tensor_parallel.slices import SlicedParts, Slices

Entry = dict[str, Any]
_PROJECTIONS = ("q_proj", "k_proj", "v_proj")


def enlarged(parts: SlicedParts, small: nn.Module, block: nn.Module, factor: int, ranks: int) -> SlicedParts:
    """For `block`, whose widths are `factor` times those of `small`. Checks it on every rank's share."""
    own, counts = Slices(block, parts, ranks), Slices(small, parts, ranks)
    units = {"query": counts.queries, "key": counts.keys, "all": 0}
    rows = {name: _enlarged(name, runs, own.length(name), factor, units) for name, runs in parts.rows.items()}
    slices = Slices(block, parts := replace(parts, rows=rows), ranks)
    for share in slices.shares:
        slices.settings(share)
        for name in rows:
            slices.rows(name, share)
    return parts


def _enlarged(name: str, runs: Runs, length: int, factor: int, units: dict[str, int]) -> Runs:
    total = sum(size for _, size in runs)
    if length in (total, total * factor) or len({size for _, size in runs}) == 1:
        return runs
    # A run with one row for each head is no width.
    scaled = tuple((kind, size if size == units[kind] else size * factor) for kind, size in runs)
    if sum(size for _, size in scaled) != length:
        raise Unproved(f"the small copy doesn't show where the rows of its {name} divide")
    return scaled


def entry_for(parts: SlicedParts, block: nn.Module, call: Call) -> Entry:
    """In the style `mlp` or `attention` where one says the same, since those serve sp too."""
    named = [
        place for name in (*parts.rows, *parts.shared, parts.output) for place in parameters_at(block, name)
    ]
    linears = [block.get_submodule(name) for name in (*parts.inputs, parts.output)]
    is_all_of_it = len(named) == len(list(block.parameters())) and all(
        isinstance(each, nn.Linear) for each in linears
    )
    has_one_input = sum(each.requires_grad for each in call.tensors()) == 1
    if is_all_of_it and has_one_input and not (parts.across or parts.head_inputs or parts.dims):
        plain = _attention(parts, block) if parts.heads else _mlp(parts, call)
        if plain:
            return plain
    keys = asdict(parts) | {"rows": {name: _proportions(runs) for name, runs in parts.rows.items()}}
    return {"style": "sliced"} | {key: value for key, value in keys.items() if value}


def _proportions(runs: Runs) -> Runs:
    unit = math.gcd(*(size for _, size in runs))
    return tuple((kind, size // unit) for kind, size in runs)


def _mlp(parts: SlicedParts, call: Call) -> Entry | None:
    shapes = {_proportions(runs) for runs in parts.rows.values()}
    if parts.sizes or set(parts.rows) != set(parts.inputs) or len(call.floats()) != 1:
        return None
    if shapes == {(("query", 1),)}:
        keys: Entry = {"inputs": parts.inputs}
    elif shapes == {(("query", 1),) * 2} and len(parts.inputs) == 1:
        keys = {"fused": parts.inputs[0]}
    else:
        return None
    return {"style": "mlp", **keys, "output": parts.output} | (
        {"shared": parts.shared} if parts.shared else {}
    )


def _attention(parts: SlicedParts, block: Any) -> Entry | None:
    if set(parts.inputs) != set(_PROJECTIONS) or set(parts.sizes) - {"num_key_value_groups"}:
        return None
    per_head = tuple(name for name in parts.rows if name not in _PROJECTIONS)
    if any(len(runs) > 1 for runs in parts.rows.values()) or any(
        parts.rows[name][0][0] != "query" for name in per_head
    ):
        return None
    keys: Entry = {
        "output": parts.output,
        "shared": tuple(name for name in parts.shared if name not in _PROJECTIONS),
        "per_head": per_head,
        "gated": block.q_proj.out_features == 2 * block.get_submodule(parts.output).in_features,
    }
    try:
        found = attention_parts(block, projections=_PROJECTIONS, fused="", **keys)
    except ValueError:
        return None
    is_same = parts.heads is not None and found.query_heads == parts.heads[0]
    return {"style": "attention"} | {key: value for key, value in keys.items() if value} if is_same else None
