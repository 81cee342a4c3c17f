"""Holds the ranks' tensors against the reference's, and words what is wrong."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from conformance.compare.bounds import Expected, constant_factor, distance
from conformance.compare.shard_map import Piece
from conformance.findings import Failure, name_ranks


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
    if wrong := [rank for rank, error in errors.items() if error > expected.bound]:
        lines = [
            f"wrong {name} on {name_ranks(wrong)}, for {during}",
            expected.describe(max(errors.values())),
        ]
        index = torch.arange(expected.value.numel())
        lines += likely_cause([(index, tensor.flatten()) for tensor in found.values()], expected, "values")
        raise Failure("value", name, wrong, "\n".join(lines))


def compare_gradients(
    by_rank: Sequence[Mapping[str, Tensor | None]],
    pieces: Mapping[str, list[Piece]],
    gradients: Mapping[str, Expected],
    during: str,
) -> None:
    """Every copy of every element must have the reference's gradient. `gradients` runs from the loss down."""
    failures: list[tuple[str, set[int], list[str]]] = []
    for name, expected in gradients.items():
        parts, absent = [], set()
        errors: dict[int, float] = {}
        for piece in pieces[name]:
            wanted = piece.of_reference(expected.value)
            local = by_rank[piece.rank].get(piece.local_name)
            if local is None and wanted.any():
                absent.add(piece.rank)
            part = torch.zeros_like(wanted) if local is None else piece.of_local(local)
            parts.append((piece.reference_index, part))
            errors[piece.rank] = max(errors.get(piece.rank, 0.0), distance(part, wanted))
        wrong = absent or {rank for rank, error in errors.items() if error > expected.bound}
        if wrong and failures:
            failures.append((name, wrong, []))
        elif absent:
            failures.append((name, wrong, ["it has no gradient: it is frozen, or cut off from the loss"]))
        elif wrong:
            size = f"{expected.describe(max(errors.values()))}; the forward pass agrees"
            failures.append((name, wrong, [size, *likely_cause(parts, expected, "gradients")]))
    if failures:
        name, wrong, details = failures[0]
        lines = [f"first wrong gradient: {name}, on {name_ranks(wrong)}", *details]
        lines.append(f"{len(failures)} of {len(gradients)} gradients are wrong, for {during}")
        raise Failure("value", name, wrong, "\n".join(lines))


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
