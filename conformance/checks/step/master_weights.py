"""A port with master weights must keep them exact, and compute with what they hold after each step."""

from collections.abc import Sequence

import torch
from torch import Tensor

from conformance.checks.forward import without_gradients
from conformance.compare.bounds import Expected, distance
from conformance.compare.copies import assemble
from conformance.families.reference import build_reference
from conformance.families.weights import cast_weights
from conformance.findings import Failure, name_ranks
from conformance.judge.locating.pairing import names_to_trace, traced_name
from conformance.judge.locating.port_names import plain_name
from conformance.judge.shard_maps import Holdings
from conformance.judge.trial import Trial
from conformance.worker import on_rank
from conformance.worker.rows import Rows
from conformance.worker.tracing import INPUT, Point, Trace

Updates = Sequence[dict[str, Tensor]]


def is_left_rounded(name: str, holdings: Holdings, updates: Updates) -> bool:
    moved = _after_the_steps(name, holdings, updates)
    return not moved.equal(holdings.reference.get_parameter(name)) and moved.equal(moved.bfloat16().float())


def require_fresh_copies(trial: Trial, holdings: Holdings, updates: Updates, batch: str) -> None:
    """The reference's bounds would hide a stale layer, so the port is held against a newly built one."""
    weights = {
        name: _after_the_steps(name, holdings, updates) for name, _ in holdings.reference.named_parameters()
    }
    stale = dict(enumerate(trial.pool.run(_first_stale_module, weights, batch)))
    if ranks := [rank for rank, module in stale.items() if module is not None]:
        lines = [
            f"after the steps, {stale[ranks[0]] or 'the model'} computes with other weights than its master "
            f"weights, on {name_ranks(ranks)}",
            "a port that is newly built from those gives another output there: a bfloat16 copy may be stale",
        ]
        raise Failure("value", stale[ranks[0]] or "logits", ranks, "\n".join(lines))


def _after_the_steps(name: str, holdings: Holdings, updates: Updates) -> Tensor:
    weight = holdings.reference.get_parameter(name).detach().double()
    return (weight + assemble(updates, holdings.pieces[name], weight)[0]).float()


def _first_stale_module(weights: dict[str, Tensor], batch: str) -> str | None:
    trained, case = _trace(batch), on_rank.built().case
    reference = cast_weights(build_reference(case.subject), torch.float32)
    reference.load_state_dict(weights, strict=False)
    on_rank.build_from(case, reference)
    rebuilt = _trace(batch)
    points = [point for point in trained if point in rebuilt and trained[point].shape == rebuilt[point].shape]
    errors = {point: distance(trained[point], rebuilt[point]) for point in points if point.slot != INPUT}
    # The two should be equal. But a kernel's order of sums may depend on where its memory lies.
    if all(
        Expected(rebuilt[at].double(), torch.bfloat16, least_steps=2).allows(each)
        for at, each in errors.items()
    ):
        return None
    return plain_name(traced_name(next(point for point, error in errors.items() if error)))


def _trace(batch: str) -> dict[Point, Tensor]:
    trace = Trace(names_to_trace(), gradients=False)
    with trace.recording():
        without_gradients(on_rank.built().model, Rows.of_this_rank(), batch)
    return trace.tensors
