"""The gradients of added weights, once steps have moved them: against the loss, and in the port's norm."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from conformance.checks.step.optimizers import NO_CLIPPING, clipped_norm
from conformance.compare.bounds import Expected
from conformance.compare.copies import are_equal, assemble
from conformance.compare.verdicts import compare_output
from conformance.families.batches import batch_names
from conformance.findings import Failure
from conformance.judge import slopes
from conformance.judge.shard_maps import Holdings
from conformance.judge.trial import Trial
from conformance.reference.routing import Routing
from conformance.text import some_of
from conformance.worker import local_state, on_rank
from conformance.worker.rows import Rows

ByRank = Sequence[Mapping[str, Tensor | None]]


@dataclass
class _Start:
    """What a rank needs to take the same step again, from weights that have moved."""

    weights: dict[str, Tensor]
    gradients: dict[str, Tensor]
    random_state: Tensor
    routing: Routing


_start: list[_Start] = []


def judge(trial: Trial, holdings: Holdings) -> None:
    clips = "clip_gradients" in trial.hooks
    losses, by_rank, norms = zip(*trial.fetch(_first_step, holdings.added, clips), strict=True)
    added = _each_once(holdings, by_rank)
    idle = [name for name in holdings.added if not any(key[0] == name for key in added)]
    norm = total_norm(holdings, by_rank)
    if not norm:
        message = (
            f"no weight gets a gradient, not even {idle[0]}: the loss is cut off from all that is trainable"
        )
        raise Failure("value", idle[0], range(len(by_rank)), message)
    if idle:
        trial.notes.append(f"these added weights get no gradient: {some_of(idle)}")
    if clips:
        expected = Expected(norm, getattr(torch, trial.case.subject.dtype))
        compare_output(
            "gradient norm", dict(enumerate(norms)), expected, "gradients with those of the added weights"
        )
    _judge_slope(trial, slopes.Slope(trial, losses, added), added)


def total_norm(holdings: Holdings, by_rank: ByRank) -> Tensor:
    """Of the gradients of the reference's weights and of the added ones, with each element once."""
    whole = [
        assemble(by_rank, holdings.pieces[name], each.double())[0]
        for name, each in holdings.reference.named_parameters()
    ]
    return torch.nn.utils.get_total_norm(
        [each.double() for each in (*_each_once(holdings, by_rank).values(), *whole)]
    )


def _judge_slope(trial: Trial, slope: slopes.Slope, added: Collection[tuple[str, int]]) -> None:
    problem = None
    for direction in slopes.DIRECTIONS if slope.is_visible else ():
        losses, by_rank = zip(*trial.fetch(_moved_step, slope.rate(direction)), strict=True)
        moved = {(name, rank): by_rank[rank][name] for name, rank in added if by_rank[rank][name] is not None}
        if not (problem := slope.problem(direction, losses, moved)):
            return
    if problem and slope.holds_for_the_reference(batch_names(trial.case.subject)[-1]):
        lines = [
            "the gradients of the added weights are not those of the loss",
            problem,
            "a reduction may be missing in the backward pass",
        ]
        raise Failure("value", "added weights", range(trial.pool.world_size), "\n".join(lines))
    trial.notes.append("the added weights' gradients were compared between replicas, but not with the loss")


def _each_once(holdings: Holdings, by_rank: ByRank) -> dict[tuple[str, int], Tensor]:
    """By name and rank, and without zeros. Replicas have equal gradients, and shards don't."""
    found: dict[tuple[str, int], Tensor] = {}
    for name in holdings.added:
        for rank, own in enumerate(by_rank):
            earlier = (found[name, other] for other in range(rank) if (name, other) in found)
            gradient = own.get(name)
            if (
                gradient is not None
                and gradient.any()
                and not any(are_equal(each, gradient) for each in earlier)
            ):
                found[name, rank] = gradient
    return found


def _first_step(
    added: Collection[str], clips: bool
) -> tuple[slopes.Loss, dict[str, Tensor | None], Tensor | None]:
    model, random_state = on_rank.built().model, torch.get_rng_state()
    model.zero_grad()
    with (routing := Routing()).recording():
        loss = _train()
    own = {name: each for name, each in local_state.at_rest(model).named_parameters() if name in added}
    gradients = {name: each.grad.clone() for name, each in own.items() if each.grad is not None}
    _start[:] = [
        _Start({name: own[name].detach().clone() for name in gradients}, gradients, random_state, routing)
    ]
    norm = clipped_norm(NO_CLIPPING) if clips else None
    return loss, local_state.take_gradients(), norm


def _moved_step(rate: float) -> tuple[slopes.Loss, dict[str, Tensor | None]]:
    start, parameters = _start[0], dict(on_rank.built().model.named_parameters())
    with torch.no_grad():
        for name, weight in start.weights.items():
            parameters[name].copy_(weight).add_(start.gradients[name], alpha=rate)
    torch.set_rng_state(start.random_state)  # an adapter may have dropout of its own
    with slopes.routed_as(start.routing):
        return _train(), local_state.take_gradients()


def _train() -> slopes.Loss:
    rows = Rows.of_this_rank()
    return slopes.train(on_rank.built().model, rows, batch_names(rows.subject)[-1])
