"""Optimizer steps that halve every parameter exactly, so that any state is known bit for bit on any mesh.

The first step takes each weight for its gradient. Later ones have zero gradients, and halve the weights again
only if the momentum is right. None needs a forward pass or a shard map.
"""

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from conformance.findings import Failure, name_ranks
from conformance.judge.trial import Trial
from conformance.plan.cases import Case
from conformance.text import some_of
from conformance.worker import local_state, on_rank


@dataclass
class _Start:
    values: dict[str, Tensor | None]
    optimizer: torch.optim.Optimizer


_starts: list[_Start] = []


def start(case: Case) -> None:
    """On a rank, as are all below that take no trial: a newly built port, and a new optimizer."""
    forget()
    on_rank.build(case)
    values = {name: local.values for name, local in local_state.local_tensors().items()}
    parameters = on_rank.built().model.requires_grad_().parameters()  # frozen ones are halved too
    _starts.append(_Start(values, torch.optim.SGD(parameters, lr=0.5, momentum=0.5, foreach=False)))


def forget() -> None:
    _starts.clear()
    on_rank.forget()


def step(is_first: bool = False) -> None:
    for parameter in local_state.at_rest(on_rank.built().model).parameters():
        parameter.grad = parameter.detach().clone() if is_first else torch.zeros_like(parameter)
    _starts[0].optimizer.step()
    _starts[0].optimizer.zero_grad()


def save(folder: Path) -> None:
    on_rank.built().port.save(on_rank.built().model, _starts[0].optimizer, folder)


def load(folder: Path) -> None:
    on_rank.built().port.load(on_rank.built().model, _starts[0].optimizer, folder)


def differences(halvings: int, built: on_rank.Built | None = None) -> list[str]:
    """The local tensors that are not what they were at the start, with the parameters halved so often."""
    built = built or on_rank.built()
    parameters, first = dict(built.model.named_parameters()), _starts[0].values
    found = {name: local.values for name, local in local_state.local_tensors(built).items()}

    def is_right(name: str) -> bool:
        now, then = found.get(name), first.get(name)
        if now is None or then is None:
            return now is then
        return now.equal(then / 2**halvings if name in parameters else then)

    return [name for name in first | found if not is_right(name)]


def require_none(differing: Sequence[list[str]], when: str) -> None:
    """`differing` has each rank's `differences`."""
    if names := list(dict.fromkeys(name for own in differing for name in own)):
        ranks = [rank for rank, own in enumerate(differing) if names[0] in own]
        lines = [f"first wrong tensor: {names[0]}, on {name_ranks(ranks)}", f"{len(names)} are wrong, {when}"]
        lines += [f"the others: {some_of(names[1:])}"] if names[1:] else []
        raise Failure("value", names[0], ranks, "\n".join(lines))


def require_state(trial: Trial, halvings: int, when: str) -> None:
    """Of the weights, then of the optimizer. That takes a step, which halves again unless it is new."""
    require_none(trial.pool.run(differences, halvings), when)
    trial.pool.run(step)
    blame = f"one step {when}; the weights were right before it, so the optimizer's state was not"
    require_none(trial.pool.run(differences, halvings + bool(halvings)), blame)


def require_to_load(trial: Trial, folder: Path, halvings: int, when: str) -> None:
    """Into a newly built port."""
    with explained(when):
        trial.pool.run(start, trial.case)
        trial.pool.run(load, folder)
    require_state(trial, halvings, when)


@contextlib.contextmanager
def new_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="conformance-", ignore_cleanup_errors=True) as folder:
        yield Path(folder)


@contextlib.contextmanager
def explained(when: str) -> Iterator[None]:
    """Adds to a crash or a hang what the port was doing."""
    try:
        yield
    except Failure as failure:
        failure.with_line(when)
        raise
