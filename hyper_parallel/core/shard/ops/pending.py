"""Which pending reductions an op lets through."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from hyper_parallel.core.shard.errors import LayoutError, must_reduce
from hyper_parallel.core.shard.operands import Operand

# Their parts can be far larger than what they add up to.
SUMS = ("sum", "avg")


@dataclass(frozen=True)
class Passage:
    """The op commutes with `reduction` held by any of `terms`. A sum must be held by all but zeros."""

    reduction: str
    terms: tuple[Any, ...]


def linear(*terms: Any) -> list[Passage]:
    """The op is linear in the terms taken together, as a + b is. a * b is `linear(a) + linear(b)`."""
    return [Passage("sum", terms), Passage("avg", terms)]


def increasing(*terms: Any) -> list[Passage]:
    """The result never falls when one term grows. In integers, an empty shard's part may overflow."""
    floats = [term for term in terms if isinstance(term, Operand) and term.dtype.is_floating_point]
    return [Passage(reduction, (term,)) for term in floats for reduction in ("max", "min")]


def selects(*terms: Any) -> list[Passage]:
    """Each element of the result is an element of one term."""
    return [*linear(*terms), Passage("max", terms), Passage("min", terms)]


def widens(source: torch.dtype, target: torch.dtype | None) -> bool:
    if target is None or target == source:
        return True
    if target.is_floating_point and not source.is_floating_point:
        return not source.is_complex and target.itemsize >= 4
    return target.itemsize > source.itemsize and torch.can_cast(source, target)


def rounds(source: torch.dtype, target: torch.dtype) -> bool:
    """Whether a cast loses digits of some value. Integers that wrap round still add up."""
    if source.is_floating_point or source.is_complex:
        return not widens(source, target)
    if target.is_floating_point or target.is_complex:
        return 2 ** (8 * source.itemsize) * torch.finfo(target).eps > 2
    return False


def must_not_round(
    name: str, axis: str, reduction: str, source: torch.dtype, target: torch.dtype
) -> LayoutError:
    return must_reduce(name, axis, reduction, but=f"a cast from {source} to {target} would round each part")


def check_cast(operand: Any, target: torch.dtype | None) -> None:
    if not isinstance(operand, Operand) or target is None:
        return
    for axis, reduction in operand.layout.pending.items():
        if not widens(operand.dtype, target) or (reduction in SUMS and rounds(operand.dtype, target)):
            raise must_not_round(operand.name, axis, reduction, operand.dtype, target)


def carried(operands: Sequence[Operand], passages: Sequence[Passage]) -> dict[str, tuple[str, Operand]]:
    """By axis, the reduction that stays pending and an operand that brings it."""
    pending: dict[str, tuple[str, Operand]] = {}
    for axis in operands[0].layout.alias_name:
        if holders := [operand for operand in operands if axis in operand.layout.pending]:
            reduction = holders[-1].layout.pending[axis]
            if objection := _objection(axis, reduction, holders, passages):
                raise must_reduce(holders[-1].name, axis, reduction, but=objection)
            pending[axis] = reduction, holders[-1]
    return pending


def _objection(axis: str, reduction: str, holders: list[Operand], passages: Sequence[Passage]) -> str | None:
    for holder in holders:
        if holder.layout.pending[axis] != reduction:
            return f"{holder.name} has a pending {holder.layout.pending[axis]}"
        is_whole = not (holder.dtype.is_floating_point or holder.dtype.is_complex)
        if (reduction == "avg" and is_whole) or (reduction == "sum" and holder.dtype == torch.bool):
            return f"{holder.dtype} can't hold the result"
    names = {holder.name for holder in holders}
    objection = f"so is {holders[0].name}" if len(holders) > 1 else "the op doesn't commute with that"
    for passage in passages:
        held = {term.name for term in passage.terms if isinstance(term, Operand)}
        if passage.reduction != reduction or not names <= held:
            continue
        others = [term for term in passage.terms if term != 0 and getattr(term, "name", None) not in names]
        if reduction != "sum" or not others:
            return None
        objection = f"{getattr(others[0], 'name', others[0])} is not, and would count once for each rank"
    return objection
