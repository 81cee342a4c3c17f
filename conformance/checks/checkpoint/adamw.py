"""AdamW has more state than momentum: second moments, and a step count that its bias correction needs."""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from conformance.checks.checkpoint import halving
from conformance.compare.copies import are_equal
from conformance.judge.trial import Trial
from conformance.plan.cases import Case
from conformance.worker import local_state, on_rank
from conformance.worker.tensors import plain_copy

# Each step's gradient, as a multiple of the weights. They vary, or Adam's steps would need no state.
_BEFORE_SAVING, _AFTERWARDS = (1.0, -0.25), 0.5
# So that a weight that starts at zero, as half of an adapter does, moves too.
_OFFSET = 0.125
# Large enough to show in bfloat16.
_LEARNING_RATE = 0.25
_WHEN = "after two steps of AdamW, a save, a load and a step, beside a run that never stopped"


def judge(trial: Trial) -> None:
    with halving.explained("while resuming AdamW"):
        results = trial.pool.run(_resume, trial.case)
    halving.require_none([tensors for tensors, _ in results], "\n".join([_WHEN, *results[0][1]]))


def _resume(case: Case) -> tuple[list[str], list[str]]:
    """The tensors that end up otherwise, and what the loaded optimizer lacked."""
    optimizer = _start(case)
    for factor in _BEFORE_SAVING:
        _step(optimizer, factor)
    with on_rank.shared_folder() as folder:
        on_rank.built().port.save(on_rank.built().model, optimizer, folder)
        dist.barrier()
        saved = _state_of(optimizer)
        _step(optimizer, _AFTERWARDS)
        unbroken, optimizer = local_state.local_tensors(), _start(case)
        on_rank.built().port.load(on_rank.built().model, optimizer, folder)
    loaded = _state_of(optimizer)
    lost = {
        key[1]: None for key, old in saved.items() if key not in loaded or not are_equal(old, loaded[key])
    }
    _step(optimizer, _AFTERWARDS)
    pairs = {name: (unbroken[name].values, own.values) for name, own in local_state.local_tensors().items()}
    differing = [
        name
        for name, (old, new) in pairs.items()
        if old is not None and new is not None and not are_equal(old, new)
    ]
    return differing, [f"the optimizer's {kind!r} is not loaded as it was saved" for kind in lost]


def _state_of(optimizer: torch.optim.Optimizer) -> dict[tuple[int, str], Tensor]:
    return {
        (number, kind): plain_copy(value.to_local() if isinstance(value, DTensor) else torch.as_tensor(value))
        for number, parameter in enumerate(optimizer.param_groups[0]["params"])
        for kind, value in optimizer.state.get(parameter, {}).items()
    }


def _start(case: Case) -> torch.optim.Optimizer:
    halving.forget()
    on_rank.build(case)
    return torch.optim.AdamW(on_rank.built().model.parameters(), _LEARNING_RATE, foreach=False)


def _step(optimizer: torch.optim.Optimizer, factor: float) -> None:
    for parameter in local_state.at_rest(on_rank.built().model).parameters():
        parameter.grad = (parameter.detach() + _OFFSET) * factor if parameter.requires_grad else None
    optimizer.step()
    optimizer.zero_grad()
