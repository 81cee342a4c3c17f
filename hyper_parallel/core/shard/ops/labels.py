"""The heart of most rules: label each dimension as einsum would, and the output's layout follows.

Dimensions with one label must be split alike. A split label that the output lacks leaves a reduction
pending. Along an integer label, an unsplit size of 1 is broadcast.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

from hyper_parallel.core.layout import Layout
from hyper_parallel.core.shard.errors import LayoutError, describe_split, must_gather, must_reduce
from hyper_parallel.core.shard.operands import Operand, operands_in
from hyper_parallel.core.shard.ops.pending import Passage, carried

# On an input, the op needs all of this dimension. On the output, every rank has all of it.
WHOLE = None

Label = int | str | None
Labelled = tuple[Operand, Sequence[Label]]
# The axes that split a label, and a dimension that has it.
_Split = tuple[tuple[str, ...], Operand, int]


def aligned(ndim: int) -> list[Label]:
    """Labels that line up from the end, as broadcasting does."""
    return list(range(-ndim, 0))


def whole_along(operand: Operand, dims: Collection[int]) -> list[Label]:
    return [WHOLE if dim in dims else label for dim, label in enumerate(aligned(operand.ndim))]


def broadcast(arguments: Any, passages: Sequence[Passage] = ()) -> Layout:
    """For an op that works element by element on all the operands in `arguments`."""
    operands = list(operands_in(arguments))
    output = aligned(max(operand.ndim for operand in operands))
    return follow([(operand, aligned(operand.ndim)) for operand in operands], output, passages)


def along(operand: Operand, dims: Collection[int], passages: Sequence[Passage] = ()) -> Layout:
    """For an op that needs `dims` whole and keeps every dimension."""
    labels = whole_along(operand, dims)
    return follow([(operand, labels)], labels, passages)


def follow(
    inputs: Sequence[Labelled], output: Sequence[Label], passages: Sequence[Passage] = (), leaves: str = "sum"
) -> Layout:
    """The output's layout. `leaves` is the reduction that a label missing from the output stands for."""
    splits = _splits(inputs)
    pending = carried([operand for operand, _ in inputs], passages)
    jobs = {axis: f"holds a pending {op} of {holder.name}" for axis, (op, holder) in pending.items()}
    reductions = {axis: op for axis, (op, _) in pending.items()}
    for label, (axes, operand, dim) in splits.items():
        for axis in axes:
            if axis in jobs:
                raise LayoutError(
                    f"{axis!r} {jobs[axis]} and also splits dimension {dim} of {operand.name}",
                    f"redistribute one of them to Replicate() on {axis!r} first",
                )
            jobs[axis] = f"splits dimension {dim} of {operand.name}"
            if label not in output:
                reductions[axis] = leaves
    kinds = {"sum" if op == "avg" else op for op in reductions.values()}
    if len(kinds) > 1:  # their order would matter
        axis, (op, holder) = next(iter(pending.items()))
        raise must_reduce(holder.name, axis, op, but=f"the result would mix {' and '.join(sorted(kinds))}")
    layout = inputs[0][0].layout.with_splits(
        [splits[label][0] if label in splits else () for label in output]
    )
    for axis, op in reductions.items():
        layout = layout.with_partial(axis, op)
    return layout


def split_as(operand: Operand, layout: Layout) -> Layout:
    """For a result with just the operand's shape, whose unsplit 1 can't shrink to an empty shard."""
    for dim, (own, axes) in enumerate(zip(operand.layout.splits, layout.splits, strict=True)):
        if own != axes:
            raise LayoutError(
                f"dimension {dim} of {operand.name} is unsplit, but another's is {describe_split(axes)}",
                "redistribute one of them to match",
            )
    return layout


def _splits(inputs: Sequence[Labelled]) -> dict[Label, _Split]:
    holders: dict[Label, list[_Split]] = defaultdict(list)
    for operand, labels in inputs:
        if len(labels) != operand.ndim:
            raise LayoutError(f"{operand.name} has {operand.ndim} dimensions, and the op takes {len(labels)}")
        for dim, (label, axes) in enumerate(zip(labels, operand.layout.splits, strict=True)):
            if label is WHOLE and axes:
                raise must_gather(operand.name, dim, axes)
            # An unsplit 1 stretches to any shard, an empty one included.
            if label is not WHOLE and (axes or operand.shape[dim] != 1 or isinstance(label, str)):
                holders[label].append((axes, operand, dim))
    for label, found in holders.items():
        _check_alike(found, broadcasts=isinstance(label, int))
    return {label: found[0] for label, found in holders.items()}


def _check_alike(found: list[_Split], broadcasts: bool) -> None:
    first_axes, first, first_dim = found[0]
    sizes = {operand.shape[dim] for _, operand, dim in found}
    for axes, operand, dim in found:
        if broadcasts and len(sizes) > 1 and operand.shape[dim] == 1:
            raise must_gather(operand.name, dim, axes, "it is broadcast")
    for axes, operand, dim in found[1:]:
        if axes != first_axes:
            raise LayoutError(
                f"dimension {first_dim} of {first.name} is {describe_split(first_axes)}, "
                f"but dimension {dim} of {operand.name} is {describe_split(axes)}",
                "redistribute one of them to match",
            )
        if axes and not broadcasts and operand.shape[dim] != first.shape[first_dim]:
            why = f"its {operand.shape[dim]} don't line up with the {first.shape[first_dim]} of {first.name}"
            raise must_gather(operand.name, dim, axes, why)
