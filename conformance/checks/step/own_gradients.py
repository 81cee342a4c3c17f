"""No reference can follow an engine that moves added weights. Its steps must follow its own gradients."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from conformance.checks.step.added_gradients import total_norm
from conformance.checks.step.optimizers import take_step
from conformance.checks.step.schedules import train
from conformance.compare.bounds import Expected, distance, largest
from conformance.families.batches import batch_names
from conformance.families.features import CLIPPING
from conformance.findings import Failure
from conformance.judge.shard_maps import Holdings
from conformance.judge.trial import Trial
from conformance.ports.contract import OptimizerSettings
from conformance.worker import local_state, on_rank
from conformance.worker.rows import Rows

# So short that the same batch gives nearly the same gradients after it.
_STEP_LENGTH = 0.02
# Gradients that are clipped to a half and then kept make the next ones 1.5 times as large.
_MOST_GROWTH = 1.25
Gradients = dict[str, Tensor | None]


class _Run(NamedTuple):
    before: dict[str, local_state.LocalTensor]
    gradients: list[Gradients]
    after: dict[str, local_state.LocalTensor]


def judge(trial: Trial, holdings: Holdings) -> None:
    """Two steps on one batch."""
    everyone = range(trial.pool.world_size)
    if not (norm := float(total_norm(holdings, [each.gradients[0] for each in trial.fetch(_run, 1)]))):
        raise Failure("value", holdings.added[0], everyone, "no weight gets a gradient")
    settings = OptimizerSettings(_STEP_LENGTH / norm, max_norm=norm / 2 if trial.asks_for(CLIPPING) else None)
    trial.case = replace(trial.case, optimizer=settings)
    trial.build_port()
    runs = trial.fetch(_run, 2)
    norms = [float(total_norm(holdings, [each.gradients[step] for each in runs])) for step in range(2)]
    if norms[1] > _MOST_GROWTH * norms[0]:
        message = (
            f"after a small step, the same batch's gradients are {norms[1] / norms[0]:.2f} times as large"
        )
        raise Failure("value", "gradients", everyone, f"{message}\noptimizer_step may not clear them")
    clipped = [min(1, settings.max_norm / (each + 1e-6)) if settings.max_norm else 1 for each in norms]
    rates = [-settings.learning_rate * each for each in (clipped[0] * (1 + settings.momentum), clipped[1])]
    for rank, run in enumerate(runs):
        for name in run.gradients[0]:
            _require_update(name, rank, run, rates, getattr(torch, trial.case.subject.dtype))


def _require_update(name: str, rank: int, run: _Run, rates: list[float], dtype: torch.dtype) -> None:
    before, after = run.before[name].values, run.after[name].values
    if before is None or after is None:
        return
    update = torch.zeros(before.shape, dtype=torch.float64)
    for rate, gradients in zip(rates, run.gradients, strict=True):
        if (gradient := gradients[name]) is not None:
            update += rate * gradient.double().view(before.shape)
    expected = Expected(update, dtype, floor=len(rates) * torch.finfo(before.dtype).eps * largest(before))
    if not expected.allows(error := distance(after.double() - before.double(), update)):
        lines = [
            f"wrong update: {name}, on rank {rank}",
            expected.describe(error),
            "that is against two steps of SGD, with momentum and any clipping, on the port's own gradients",
        ]
        raise Failure("value", name, [rank], "\n".join(lines))


def _run(steps: int) -> _Run:
    rows, random_state = Rows.of_this_rank(), torch.get_rng_state()
    before, gradients = local_state.local_tensors(), []
    for _ in range(steps):
        torch.set_rng_state(random_state)  # an adapter may have dropout of its own
        train(on_rank.built().model, rows, batch_names(rows.subject)[-1])
        gradients.append(local_state.read_gradients())
        take_step(None, None)
    return _Run(before, gradients, local_state.local_tensors())
