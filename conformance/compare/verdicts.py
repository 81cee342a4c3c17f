"""Holds the ranks' tensors against the reference's, and words what is wrong."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from conformance.compare.bounds import Expected, constant_factor, distance, largest
from conformance.compare.shard_map import Piece
from conformance.findings import Failure, Reading, name_ranks
from conformance.text import some_of


def compare_output(name: str, by_rank: Mapping[int, Tensor | None], expected: Expected, during: str) -> None:
    """For a tensor that each of these ranks must have whole."""
    found = {rank: tensor for rank, tensor in by_rank.items() if tensor is not None}
    if absent := by_rank.keys() - found.keys():
        raise Failure("structure", name, absent, f"no {name} on {name_ranks(absent)}, for {during}")
    if misshapen := [rank for rank, tensor in found.items() if tensor.shape != expected.value.shape]:
        shapes = f"{tuple(found[misshapen[0]].shape)}, not {tuple(expected.value.shape)}"
        raise Failure(
            "structure", name, misshapen, f"{name} on {name_ranks(misshapen)}: shape {shapes}, for {during}"
        )
    errors = {rank: distance(tensor, expected.value) for rank, tensor in found.items()}
    if wrong := [rank for rank, error in errors.items() if not expected.allows(error)]:
        lines = [
            f"wrong {name} on {name_ranks(wrong)}, for {during}",
            expected.describe(max(errors.values())),
        ]
        index = torch.arange(expected.value.numel())
        lines += likely_cause([(index, tensor.flatten()) for tensor in found.values()], expected, "values")
        raise Failure("value", name, wrong, "\n".join(lines), [expected.reading(name, max(errors.values()))])


@dataclass(frozen=True)
class Misfit:
    """`details` is None where the ranks have no tensor at all. `readings` are of every weight."""

    ranks: set[int]
    details: Callable[[], list[str]] | None
    readings: Sequence[Reading] = ()


def misfits(
    by_rank: Sequence[Mapping[str, Tensor | None]],
    pieces: Mapping[str, list[Piece]],
    by_weight: Mapping[str, Expected],
    noun: str,
) -> dict[str, Misfit]:
    """For tensors laid out like the weights: every copy of every element must be the reference's."""
    found = {}
    readings: list[Reading] = []
    worst: dict[str, float] = {}
    for name, expected in by_weight.items():
        parts, absent = [], set()
        errors: dict[int, float] = {}
        for piece in pieces[name]:
            wanted = piece.of_reference(expected.value)
            local = by_rank[piece.rank].get(piece.local_name)
            if local is None and not expected.allows(largest(wanted)):
                absent.add(piece.rank)
            part = torch.zeros_like(wanted) if local is None else piece.of_local(local)
            parts.append((piece.reference_index, part))
            errors[piece.rank] = max(errors.get(piece.rank, 0.0), distance(part, wanted))
        worst[name] = max(errors.values(), default=0.0)
        if absent:
            found[name] = Misfit(absent, None, readings)
        elif wrong := {rank for rank, error in errors.items() if not expected.allows(error)}:
            found[name] = Misfit(
                wrong, partial(_details, max(errors.values()), parts, expected, noun), readings
            )
    if found:
        readings += [by_weight[name].reading(name, error) for name, error in worst.items()]
    return found


def gradient_failure(wrong: Mapping[str, Misfit], total: int, during: str) -> Failure:
    """`wrong` runs from the loss downwards."""
    name, first = next(iter(wrong.items()))
    size, *causes = first.details() if first.details else ["it is missing: frozen, or cut off from the loss"]
    lines = [
        f"first wrong gradient: {name}, on {name_ranks(first.ranks)}",
        f"{size}; the forward pass agrees",
        *causes,
    ]
    lines.append(f"{len(wrong)} of {total} gradients are wrong, for {during}")
    return Failure("value", name, first.ranks, "\n".join(lines), first.readings)


def update_failure(wrong: Mapping[str, Misfit], total: int, during: str) -> Failure:
    """Names the weight that is furthest off, since others may be wrong only through it."""
    errors = {each.name: each.error for each in next(iter(wrong.values())).readings}
    name, *others = sorted(wrong, key=lambda each: -errors[each])
    worst = wrong[name]
    lines = [f"wrong update: {name}, on {name_ranks(worst.ranks)}"]
    lines += worst.details() if worst.details else ["the parameter is gone"]
    lines.append(f"{len(wrong)} of {total} parameters are wrong, after {during}")
    lines += [f"the others, worst first: {some_of(others)}"] if others else []
    return Failure("value", name, worst.ranks, "\n".join(lines), worst.readings)


def _details(
    error: float, parts: Sequence[tuple[Tensor, Tensor]], expected: Expected, noun: str
) -> list[str]:
    return [expected.describe(error), *likely_cause(parts, expected, noun)]


def likely_cause(parts: Sequence[tuple[Tensor, Tensor]], expected: Expected, noun: str) -> list[str]:
    """`parts` pairs flat indices into the reference with a rank's values for them."""
    reference = expected.value.flatten()
    factor = constant_factor(
        [values for _, values in parts], [reference[index] for index, _ in parts], expected.bound
    )
    if factor is not None:
        return [f"it is {factor:#.3g} times the reference" if factor else "it is zero"]
    total = torch.zeros_like(reference)
    for index, values in parts:
        total.index_add_(0, index, values.double())
    copies = max(1, sum(len(index) for index, _ in parts) // len(reference))
    for verb, combined in (("sum", total), ("average", total / copies)):
        if copies > 1 and distance(combined, reference) <= copies * expected.bound:
            return [f"the ranks' {noun} {verb} to the reference's: a reduction is missing"]
    return []
