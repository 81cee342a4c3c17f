"""Scaled dot-product attention, with grouped heads."""

from dataclasses import replace

from hyper_parallel.core.shard.errors import LayoutError, must_gather
from hyper_parallel.core.shard.operands import Operand
from hyper_parallel.core.shard.ops.function_rules import Verdict, rules, unless_empty
from hyper_parallel.core.shard.ops.labels import WHOLE, Labelled, aligned, follow
from hyper_parallel.core.shard.ops.pending import linear

_HEADS = -3
# An integer label, so that a mask broadcasts along it.
_QUERIES = 0


def _attention(
    query: Operand,
    key: Operand,
    value: Operand,
    attn_mask: Operand | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Verdict:
    if dropout_p:
        raise LayoutError(f"dropout_p={dropout_p} depends on the ranks' random states", "pass 0")
    if enable_gqa:
        key, value = (_with_a_head_for_each_query(each, query) for each in (key, value))
    # The causal mask counts from a shard's first query, not the sequence's.
    queries = WHOLE if is_causal else _QUERIES
    inputs: list[Labelled] = [
        (query, [*aligned(query.ndim - 2), queries, WHOLE]),
        (key, [*aligned(key.ndim - 2), WHOLE, WHOLE]),
        (value, [*aligned(value.ndim - 2), WHOLE, "width"]),
    ]
    if attn_mask is not None:
        inputs.append((attn_mask, [*aligned(attn_mask.ndim - 2), queries, WHOLE][-attn_mask.ndim :]))
    batch = _batch_shape([query, key, value])
    layout = follow(inputs, [*aligned(len(batch)), queries, "width"], linear(value))
    own_shape = query.own_shape_of(layout, [*batch, query.shape[-2], value.shape[-1]])
    return Verdict(layout, unless_empty(own_shape, autocasts=True))


def _with_a_head_for_each_query(shared: Operand, query: Operand) -> Operand:
    """Each rank must hold just the heads that its queries use."""
    heads, query_heads, axes = shared.shape[_HEADS], query.shape[_HEADS], shared.axes_on(_HEADS)
    if heads in (0, 1) or not axes:
        return shared
    group = query_heads // heads
    served = [len(shard) * group for shard in shared.shards(_HEADS)]
    if axes == query.axes_on(_HEADS) and served != list(map(len, query.shards(_HEADS))):
        why = f"its {heads} heads are not cut where the groups of query's {query_heads} are"
        raise must_gather(shared.name, shared.dim(_HEADS), axes, why)
    return replace(shared, shape=(*shared.shape[:_HEADS], query_heads, *shared.shape[-2:]))


def _batch_shape(operands: list[Operand]) -> list[int]:
    """The first size other than 1 on each dimension, which for grouped heads is the query's."""
    dims = range(-max(operand.ndim for operand in operands), -2)
    sizes = [[operand.shape[dim] for operand in operands if operand.ndim >= -dim] for dim in dims]
    return [next((size for size in found if size != 1), 1) for found in sizes]


RULES = rules(_attention, "scaled_dot_product_attention")
