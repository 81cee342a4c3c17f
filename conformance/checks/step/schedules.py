"""Which optimizer steps a port and the reference take."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.utils import get_total_norm

from conformance.families.batches import batch_names
from conformance.families.subject import Subject
from conformance.families.weights import buffers_kept
from conformance.ports.contract import OptimizerSettings
from conformance.reference.expectations import exact_reference
from conformance.worker.rows import Rows

# The 2-norm of an unclipped first update. Far above rounding, and too small to make the model chaotic.
_STEP_LENGTH = 0.5


@dataclass(frozen=True)
class Step:
    """The gradients of `batches` are accumulated."""

    batches: tuple[str, ...]
    max_norm: float | None = None
    loss_factor: float = 1.0


@dataclass(frozen=True)
class Schedule:
    steps: tuple[Step, ...]
    learning_rate: float
    frozen_by_the_port: frozenset[str]

    @property
    def settings(self) -> OptimizerSettings:
        return OptimizerSettings(self.learning_rate, max_norm=self.steps[0].max_norm)

    @property
    def first_batch(self) -> str:
        return self.steps[0].batches[0]


def schedule_for(
    subject: Subject, shards: int, clips: bool, frozen: frozenset[str], is_the_ports_own: bool
) -> Schedule | None:
    """One step is clipped, and the other must not be. None if no weight of the reference is left to train."""

    def norm_of(batches: tuple[str, ...]) -> float:
        gradients = average_gradients(exact_reference(subject), subject, shards, Step(batches), frozen)
        return float(get_total_norm(gradients.values()))

    names = tuple(batch_names(subject))
    first, second = (names[:2], names[-2:]) if is_the_ports_own else (names[-2:-1], names[-1:])
    if not (norm := norm_of(first)):
        return None
    if is_the_ports_own:  # an engine has one threshold for a whole run, so the second loss is raised past it
        limit = 2 * norm if clips else None
        steps = Step(first, limit), Step(second, limit, 4 * norm / norm_of(second))
    else:
        steps = Step(first, norm / 2 if clips else None), Step(second, norm * 8 if clips else None)
    return Schedule(steps, _STEP_LENGTH / norm / (2 if is_the_ports_own else 1), frozen)


def train(model: nn.Module, rows: Rows, *names: str) -> dict[str, Tensor]:
    rows.train(model, {name: rows.batch(name, model) for name in names})
    return {}


def average_gradients(
    model: nn.Module, subject: Subject, shards: int, step: Step, frozen: frozenset[str]
) -> dict[str, Tensor]:
    """Leaves them on the reference too."""
    model.zero_grad()
    for shard in range(shards):
        with buffers_kept(model):
            train(model, Rows(subject, shard, shards, loss_factor=step.loss_factor), *step.batches)
    gradients = every_gradient(model)
    for weight, gradient in gradients.items():
        gradient *= 0 if weight in frozen else 1 / shards
    return gradients


def every_gradient(model: nn.Module) -> dict[str, Tensor]:
    """An expert with no token may have none. The optimizer would pass it over, and lose its momentum."""
    for parameter in model.parameters():
        if parameter.requires_grad and parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
    return {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
