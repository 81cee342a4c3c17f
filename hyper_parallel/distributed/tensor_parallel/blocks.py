"""What a style says of a block's parts, held against the block. Needs no mesh."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from torch import nn

from hyper_parallel.distributed.tensor_parallel.heads import HeadShare

Kind = TypeVar("Kind", bound=nn.Module)
# Rows that follow each other: "query" or "key" for the heads that they belong to, and how many they are.
Runs = Sequence[tuple[str, int]]


class MlpParts(NamedTuple):
    """`shared` names the parts that act on each hidden unit alike. `fused` stands for absent `inputs`."""

    inputs: Sequence[str]
    output: str
    shared: Sequence[str]
    fused: str


@dataclass(frozen=True)
class HeadedBlock:
    """`rows` is by the name of a part or a parameter. `sizes` names attributes that grow with the heads.

    `is_plain`: four linears, which the layout rules can follow.
    """

    query_heads: int
    key_heads: int
    rows: Mapping[str, Runs]
    output: str
    shared: Sequence[str]
    sizes: Mapping[str, str]
    is_plain: bool = False


def attention_parts(
    block: Any,
    *,
    projections: tuple[str, str, str],
    fused: str,
    output: str,
    shared: Sequence[str],
    per_head: Sequence[str],
    gated: bool,
) -> HeadedBlock:
    head_dim = getattr(block, "head_dim", None)
    if not isinstance(head_dim, int) or not hasattr(block, "num_key_value_groups"):
        raise ValueError(f"{type(block).__name__} lacks head_dim or num_key_value_groups")
    query, key, value = projections
    width = part_of(block, output, nn.Linear).in_features
    rows: dict[str, Runs] = {name: [("query", _length(block, name))] for name in per_head}
    sizes = {}
    if hasattr(block, fused) and not hasattr(block, query):
        sizes = {"num_heads": "query", "num_key_value_heads": "key"}
        if not all(hasattr(block, name) for name in sizes):
            raise ValueError(
                f"{type(block).__name__} doesn't cut {fused} by its own num_heads and num_key_value_heads; "
                "replace it by hyper_parallel.components.fused_qkv_attention"
            )
        key_width = block.num_key_value_heads * head_dim
        rows[fused] = [("query", width), ("key", key_width), ("key", key_width)]
    else:
        of_query, key_width, of_value = (part_of(block, name, nn.Linear).out_features for name in projections)
        if (width * (1 + gated), of_value) != (of_query, key_width):
            hint = f"; if {query} holds a gate for each head too, set gated" * (of_query == 2 * width)
            raise ValueError(f"the widths of {query} and {output}, or of {key} and {value}, differ{hint}")
        rows |= {query: [("query", of_query)], key: [("key", key_width)], value: [("key", key_width)]}
    is_plain = not (sizes or per_head or gated)
    parts = HeadedBlock(width // head_dim, key_width // head_dim, rows, output, shared, sizes, is_plain)
    return _checked(block, parts)


def headed_parts(
    block: nn.Module,
    *,
    counts: tuple[str, str],
    by_query: Sequence[str],
    by_key: Sequence[str],
    fused: Mapping[str, Sequence[str]],
    output: str,
    shared: Sequence[str],
) -> HeadedBlock:
    """A name in `by_query` or `by_key` is of a part, a parameter or a size."""
    query_heads, key_heads = (_size(block, name) for name in counts)
    kinds = (
        {counts[1]: "key", counts[0]: "query"}
        | dict.fromkeys(by_query, "query")
        | dict.fromkeys(by_key, "key")
    )
    sizes = {name: kind for name, kind in kinds.items() if isinstance(getattr(block, name, None), int)}
    rows: dict[str, Runs] = {
        name: [(kind, _length(block, name))]
        for name, kind in kinds.items()
        if name not in sizes and parameters_at(block, name)
    }
    for name, widths in fused.items():
        if unknown := [width for width in widths if width not in sizes]:
            raise ValueError(f"{unknown[0]}, in fused {name}, is no size that by_query or by_key lists")
        rows[name] = [(sizes[width], _size(block, width)) for width in widths]
    return _checked(block, HeadedBlock(query_heads, key_heads, rows, output, shared, sizes))


def _checked(block: nn.Module, parts: HeadedBlock) -> HeadedBlock:
    heads = {"query": parts.query_heads, "key": parts.key_heads}
    if parts.query_heads % parts.key_heads:
        raise ValueError(f"its {parts.key_heads} key heads don't divide its {parts.query_heads} query heads")
    columns = {parts.output: [("query", part_of(block, parts.output, nn.Linear).in_features)]}
    for name, runs in {**parts.rows, **columns}.items():
        for kind, length in runs:
            if length % heads[kind]:
                raise ValueError(f"{name} has {length} rows for {heads[kind]} {kind} heads, so none for each")
    for name, runs in parts.rows.items():
        if (found := _length(block, name)) != (wanted := sum(length for _, length in runs)):
            raise ValueError(f"{name} has {found} rows, not {wanted}")
    return parts


def rows_by_rank(
    runs: Runs, heads: Mapping[str, int], shares: Sequence[HeadShare]
) -> list[tuple[range, ...]]:
    """The rows of each rank's heads, neighbours joined."""
    found = []
    for share in shares:
        rows: list[range] = []
        offset = 0
        for kind, length in runs:
            size = length // heads[kind]
            for start in (
                offset + head * size for head in (share.queries if kind == "query" else share.keys)
            ):
                rows.append(
                    range(rows.pop().start if rows and rows[-1].stop == start else start, start + size)
                )
            offset += length
        found.append(tuple(rows))
    return found


def part_of(block: nn.Module, name: str, kind: type[Kind]) -> Kind:
    parts = dict(block.named_modules())
    if name not in parts:
        raise ValueError(f"it has no part {name!r}, only {', '.join(filter(None, parts))}")
    part = parts[name]
    if not isinstance(part, kind):
        found = type(part).__name__
        if found == kind.__name__:  # such as an adapter's layer
            found = f"{type(part).__module__}.{found}"
        raise ValueError(f"{name or 'it'} is a {found}, not a {kind.__name__}")
    return part


def parameters_at(block: nn.Module, name: str) -> list[tuple[nn.Module, str]]:
    """One parameter, or those of a part, each by its owner. None for a part that the config turned off."""
    if name in dict(block.named_parameters()):
        owner, _, leaf = name.rpartition(".")
        return [(block.get_submodule(owner), leaf)]
    if name and getattr(block, name, block) is None:
        return []
    owners = part_of(block, name, nn.Module).modules()
    return [(owner, leaf) for owner in owners for leaf, _ in owner.named_parameters(recurse=False)]


def _length(block: nn.Module, name: str) -> int:
    shapes = {owner.get_parameter(leaf).shape[:1] for owner, leaf in parameters_at(block, name)}
    if len(shapes) != 1 or not all(shapes):
        raise ValueError(f"the weights of {name} have no common number of rows")
    return shapes.pop()[0]


def _size(block: nn.Module, name: str) -> int:
    if not isinstance(size := getattr(block, name, None), int) or size < 1:
        sizes = [each for each, value in vars(block).items() if type(value) is int]
        raise ValueError(f"it has no size {name!r}, only {', '.join(sizes)}")
    return size
