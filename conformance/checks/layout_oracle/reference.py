"""The unsplit op, and whether the ranks' pieces add up to it. Runs in the judge's process."""

from collections.abc import Sequence

import torch
from torch import Tensor

from conformance.checks.layout_oracle import pieces
from conformance.checks.layout_oracle.examples import (
    OUTPUT,
    Example,
    Held,
    Observation,
    name_after_call,
    name_gradient,
    name_places,
)
from conformance.findings import Failure, Kind, name_ranks

# Relative to the largest value, or to 1. A result sums at most 7**3 float64 terms below 2**7 in another
# order, which moves it by less than 1e-11; one step through float32 moves it by about 1e-8.
_TOLERANCE = 1e-10


def unsplit_results(example: Example) -> dict[str, Tensor]:
    leaves = pieces.whole_inputs(example)
    tracked = {
        name_gradient(number): leaf.requires_grad_()
        for number, leaf in enumerate(leaves)
        if example.with_gradients and leaf.is_floating_point()
    }
    with torch.enable_grad():
        inputs = [leaf.clone() for leaf in leaves]
        output = example.function(*example.args_with(inputs), **example.kwargs)
    results = {OUTPUT: output, **{name_after_call(number): each for number, each in enumerate(inputs)}}
    if tracked:
        incoming = pieces.whole_output_gradient(example, output.shape)
        results |= zip(tracked, torch.autograd.grad(output, list(tracked.values()), incoming), strict=True)
    return {name: tensor.detach() for name, tensor in results.items()}


def check(example: Example, seen: Sequence[Observation]) -> None:
    """Raises Failure unless the ranks, in `seen` by rank, refused rightly or computed the unsplit op."""
    if errors := {rank: each.error for rank, each in enumerate(seen) if each.error is not None}:
        raise _failure(
            "structure", example, list(errors), f"the rule accepts, but then: {errors[min(errors)]}"
        )
    if refusals := {rank: each.refusal for rank, each in enumerate(seen) if each.refusal is not None}:
        ranks, reason = list(refusals), refusals[min(refusals)]
        if len(ranks) < len(seen):
            raise _failure("structure", example, ranks, f"only some ranks refuse: {reason}")
        if example.required:
            raise _failure("structure", example, ranks, f"refused, though no data need move: {reason}")
        if example.op not in reason:
            raise _failure("structure", example, ranks, f"the refusal doesn't name the op: {reason}")
        return
    for name, expected in unsplit_results(example).items():
        held = [each.tensors[name] for each in seen]
        _check_structure(example, name, expected, held)
        _check_values(example, name, expected, held)


def _check_structure(example: Example, name: str, expected: Tensor, held: list[Held]) -> None:
    places = held[0].places
    if ranks := [rank for rank, each in enumerate(held) if each.places != places]:
        problem = f"{name} is {name_places(held[ranks[0]].places)}, but {name_places(places)} on rank 0"
        raise _failure("structure", example, ranks, problem)
    if any(isinstance(place, int) and place >= expected.ndim for place in places):
        problem = f"{name} is {name_places(places)}, but has {expected.ndim} dimensions"
        raise _failure("structure", example, range(len(held)), problem)
    problems = {}
    for rank, (each, at) in enumerate(zip(held, pieces.coordinates(example.mesh), strict=True)):
        shard = pieces.shard_of(expected, places, example.mesh, at)
        found = (each.shape, each.local_shape, each.dtype)
        wanted = (tuple(expected.shape), tuple(shard.shape), expected.dtype)
        if found != wanted:
            problems[rank] = f"has the shape, local shape and dtype {found}, expected {wanted}"
    if problems:
        problem = f"{name}, as {name_places(places)}, {problems[min(problems)]}"
        raise _failure("structure", example, list(problems), problem)


def _check_values(example: Example, name: str, expected: Tensor, held: list[Held]) -> None:
    if not expected.numel():
        return
    places, mesh = held[0].places, example.mesh
    shards = pieces.reduce_pending([each.local() for each in held], places, mesh)
    allowed = _TOLERANCE * max(1.0, expected.abs().max().item())
    problems = {}
    for rank, (found, at) in enumerate(zip(shards, pieces.coordinates(mesh), strict=True)):
        wanted = pieces.shard_of(expected, places, mesh, at)
        wrong = ~((found - wanted).abs() <= allowed)  # so that a NaN is wrong
        if wrong.any():
            problems[rank] = (
                f"holds {found[wrong][0]:.10g} where the unsplit op gives {wanted[wrong][0]:.10g}"
            )
    if problems:
        problem = f"{name}, as {name_places(places)}, {problems[min(problems)]}"
        raise _failure("value", example, list(problems), problem)


def _failure(kind: Kind, example: Example, ranks: Sequence[int], problem: str) -> Failure:
    lines = [
        f"wrong layout rule for {example.op}, on {name_ranks(ranks)}",
        f"example: {example}{'' if example.with_gradients else ', with no gradients'}",
        problem,
        "for each mesh axis, R is replicated, S0 split on dimension 0, and P(sum) a pending sum",
    ]
    return Failure(kind, example.op, ranks, "\n".join(lines))
