"""Judges gradients that no reference has: they must predict how the loss changes as the weights move."""

import contextlib
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from conformance.compare.bounds import Expected, working_dtype
from conformance.families.weights import buffers_kept
from conformance.judge.trial import Trial
from conformance.reference.expectations import exact_reference
from conformance.reference.routing import Routing
from conformance.worker.rows import Rows
from conformance.worker.tensors import plain_copy

# The change of the loss, in bounds: so a gradient that is 1% off shows, and the curvature is negligible.
_CHANGE = 256
# Multiples of that change. A kink in the loss may lie on one side, so a miss is tried again on the other.
DIRECTIONS = (-1.0, 0.25)
Gradients = Mapping[Any, Tensor]


class Loss(NamedTuple):
    """`value` is None, and `outputs` empty, on a rank where the port takes no loss from the judge."""

    value: float | None
    outputs: dict[str, Tensor]


def train(model: nn.Module, rows: Rows, name: str) -> Loss:
    """Leaves the gradients."""
    batch, seen = rows.batch(name, model), [Loss(None, {})]

    @torch.no_grad()
    def watch(_: str, output: Any) -> None:
        results = rows.results(batch, output)
        seen.append(
            Loss(
                float(rows.loss_of(name, batch, results)),
                {key: plain_copy(each) for key, each in results.items()},
            )
        )

    with buffers_kept(model):
        rows.train(model, {name: batch}, watch)
    return seen[-1]


def routed_as(routing: Routing | None) -> contextlib.AbstractContextManager[object]:
    """A token that changed its experts would make the loss jump. No score moves by float16's rounding."""
    return routing.following(torch.float16) if routing else contextlib.nullcontext()


class Slope:
    """From each rank's loss, and from gradients in which each element comes once."""

    def __init__(self, trial: Trial, losses: Sequence[Loss], gradients: Gradients) -> None:
        self._trial, self._gradients = trial, gradients
        self._loss = self._mean(losses)
        dtype = working_dtype(getattr(torch, trial.case.subject.dtype))
        # The loss is a mean over the outputs, so rounding moves it no further than it moves them.
        outputs = (tensor.double() for each in losses for tensor in each.outputs.values())
        self._bound = max((Expected(tensor, dtype).bound for tensor in outputs), default=0.0)

    @property
    def is_visible(self) -> bool:
        if self._trial.case.subject.dtype == "bfloat16":  # a step beyond its rounding is no longer straight
            return False
        return self._loss is not None and _product(self._gradients, self._gradients) > 0

    def rate(self, direction: float) -> float:
        """The multiple of its gradient to add to each weight."""
        return _rate(self._bound, self._gradients, direction) if self.is_visible else 0.0

    def problem(self, direction: float, losses: Sequence[Loss], gradients: Gradients) -> str | None:
        """`losses` and `gradients` are from the weights that have moved so."""
        change = (self._mean(losses) or 0.0) - (self._loss or 0.0)
        predicted = _predicted(self.rate(direction), self._gradients, gradients)
        if abs(change - predicted) <= self._bound:
            return None
        return f"they predict a change of {predicted:.3g}, give or take {self._bound:.1g}; it is {change:.3g}"

    def holds_for_the_reference(self, batch: str) -> bool:
        """A model may pass gradients straight through a rounding, or cut them off, on purpose."""
        model, rows = exact_reference(self._trial.case.subject), Rows(self._trial.case.subject, 0, 1)

        def measure() -> tuple[float, dict[str, Tensor]]:
            model.zero_grad()
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(0)
                loss = train(model, rows, batch).value or 0.0
            return loss, {name: each.grad for name, each in model.named_parameters() if each.grad is not None}

        with (routing := Routing()).recording():
            before, gradients = measure()
        rate = _rate(self._bound, gradients, DIRECTIONS[0])
        for name, gradient in gradients.items():
            model.get_parameter(name).data.add_(gradient, alpha=rate)
        with routed_as(routing):
            after, moved = measure()
        return abs(after - before - _predicted(rate, gradients, moved)) <= self._bound

    def _mean(self, losses: Sequence[Loss]) -> float | None:
        mesh = self._trial.case.mesh
        by_shard = {
            mesh.data_shard(rank): each.value for rank, each in enumerate(losses) if each.value is not None
        }
        return sum(by_shard.values()) / len(by_shard) if len(by_shard) == mesh.data_shards else None


def _rate(bound: float, gradients: Gradients, direction: float) -> float:
    return direction * _CHANGE * bound / _product(gradients, gradients)


def _predicted(rate: float, before: Gradients, after: Gradients) -> float:
    """By the trapezoid rule."""
    return rate * (_product(before, before) + _product(before, after)) / 2


def _product(first: Mapping[Hashable, Tensor], second: Mapping[Hashable, Tensor]) -> float:
    return sum(float((each.double() * second[key]).sum()) for key, each in first.items() if key in second)
