"""Explains a wrong norm of right gradients. The port takes the norm of each weight's gradient alone."""

from collections import defaultdict

import torch
from torch import Tensor

from conformance.checks.step.optimizers import NO_CLIPPING, clipped_norm
from conformance.checks.step.schedules import Schedule, average_gradients, train
from conformance.findings import Failure
from conformance.judge.shard_maps import Holdings
from conformance.judge.trial import Trial
from conformance.reference.expectations import exact_reference
from conformance.text import some_of
from conformance.worker import local_state, on_rank
from conformance.worker.rows import Rows

# The local tensors that hold a weight, each as a rank and a name.
Holders = frozenset[tuple[int, str]]
_NAMES_SHOWN = 8


def explained(trial: Trial, holdings: Holdings, schedule: Schedule, failure: Failure) -> Failure:
    subject, first = trial.case.subject, failure.finding
    failure.with_line("the gradients themselves are right")
    if "optimizer_step" in trial.hooks:  # which takes no norm without a step
        return failure
    gradients = average_gradients(
        exact_reference(subject),
        subject,
        trial.case.mesh.data_shards,
        schedule.steps[0],
        schedule.frozen_by_the_port,
    )
    squares = {name: float(gradient.square().sum()) for name, gradient in gradients.items()}
    groups = _fused_groups(holdings, squares)
    try:
        norms = trial.pool.run(_norms_alone, schedule.first_batch, list(groups))[first.ranks[0]]
    except Failure:  # the fault is found already
        return failure
    # Far more than rounding, and less than any miscount.
    tolerance = 8 * torch.finfo(torch.bfloat16).eps
    miscounted: dict[str, list[str]] = defaultdict(list)
    for names, norm in zip(groups.values(), norms, strict=True):
        expected = sum(squares[name] for name in names)
        is_zero_but_for_rounding = expected < torch.finfo(torch.float32).eps * sum(squares.values())
        if not is_zero_but_for_rounding and abs((times := float(norm) ** 2 / expected) - 1) > tolerance:
            miscounted[_wording(times, tolerance)] += names
    for how, names in miscounted.items():
        failure.with_line(f"{how}: {some_of(names, _NAMES_SHOWN)}")
    return failure


def _wording(times: float, tolerance: float) -> str:
    if times == 0:
        return "left out of the norm"
    if times > 1 and abs(times - round(times)) < tolerance * times:
        return f"counted {round(times)} times"
    return "only a part is counted" if times < 1 else "counted more than once"


def _fused_groups(holdings: Holdings, squares: dict[str, float]) -> dict[Holders, list[str]]:
    """Weights that share a local tensor can only be tried together."""
    groups: dict[Holders, list[str]] = {}
    for name in squares:
        holders, names = frozenset((each.rank, each.local_name) for each in holdings.pieces[name]), [name]
        for other in [each for each in groups if each & holders]:
            holders, names = holders | other, groups.pop(other) + names
        groups[holders] = names
    return groups


def _norms_alone(batch: str, groups: list[Holders]) -> list[Tensor]:
    model, rank = on_rank.built().model, torch.distributed.get_rank()
    train(model, Rows.of_this_rank(), batch)
    parameters = dict(local_state.at_rest(model).named_parameters())
    gradients = {name: each.grad for name, each in parameters.items() if each.grad is not None}
    norms = []
    for holders in groups:
        for name, gradient in gradients.items():
            parameters[name].grad = gradient.clone() if (rank, name) in holders else gradient * 0
        norms.append(clipped_norm(NO_CLIPPING))
    return norms
