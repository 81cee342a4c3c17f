"""The same optimizer steps, on the reference and on a rank."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from conformance.checks.forward import without_gradients
from conformance.families.batches import batch_names
from conformance.families.subject import Subject
from conformance.families.weights import buffers_kept
from conformance.judge.programs import Key, record_backward_order
from conformance.reference.expectations import exact_reference
from conformance.reference.routing import Routing
from conformance.worker import local_state, on_rank
from conformance.worker.rows import Rows
from conformance.worker.tensors import plain_copy, whole

# The 2-norm of an unclipped first update. Far above rounding, and too small to make the model chaotic.
_STEP_LENGTH = 0.5
_MOMENTUM = 0.5
NO_CLIPPING = 1e12
NORM = "gradient norm of step {}"


@dataclass(frozen=True)
class Schedule:
    """A batch for each step. Plain SGD, since Adam would hide a constant factor."""

    batches: tuple[str, ...]
    learning_rate: float
    # One that fires, then one that must not.
    max_norms: tuple[float, float] | None
    frozen_by_the_port: frozenset[str]


class Steps(NamedTuple):
    """`updates` say how far each local tensor moved."""

    outputs: dict[str, Tensor]
    updates: dict[str, Tensor]
    changed_buffers: set[str]


def schedule_for(subject: Subject, shards: int, clips: bool, frozen: frozenset[str]) -> Schedule | None:
    """None if no weight of the reference is left to train."""
    batches = tuple(batch_names(subject)[-2:])
    gradients = average_gradients(exact_reference(subject), subject, shards, batches[0], frozen)
    norm = float(torch.nn.utils.get_total_norm(gradients.values()))
    max_norms = (norm / 2, norm * 8) if clips else None
    return Schedule(batches, _STEP_LENGTH / norm, max_norms, frozen) if norm else None


def train(model: nn.Module, rows: Rows, name: str) -> dict[str, Tensor]:
    rows.train(model, {name: rows.batch(name, model)})
    return {}


def average_gradients(
    model: nn.Module, subject: Subject, shards: int, name: str, frozen: Collection[str]
) -> dict[str, Tensor]:
    """Leaves them on the reference too."""
    model.zero_grad()
    for shard in range(shards):
        with buffers_kept(model):
            train(model, Rows(subject, shard, shards), name)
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


def on_reference(subject: Subject, shards: int, schedule: Schedule, model: nn.Module) -> dict[Key, Tensor]:
    seen: dict[Key, Tensor] = {}
    before = {name: parameter.detach().double().clone() for name, parameter in model.named_parameters()}
    finished, optimizer = record_backward_order(model), _optimizer(model, schedule.learning_rate, {})
    for number, name in enumerate(schedule.batches, 1):
        average_gradients(model, subject, shards, name, schedule.frozen_by_the_port)
        if schedule.max_norms:
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), schedule.max_norms[number - 1])
            seen.update({(shard, NORM.format(number)): norm for shard in range(shards)})
        optimizer.step()
    for shard in range(shards):
        outputs = _outputs_afterwards(model, Rows(subject, shard, shards), schedule)
        seen.update({(shard, name): tensor for name, tensor in outputs.items()})
    for name in {**finished, **before}:
        seen[None, name] = model.get_parameter(name).detach() - before[name]
    return seen


def on_port(schedule: Schedule, added: Collection[str], resume: bool, routing: Routing | None) -> Steps:
    """The `added` weights and the buffers are held still, since the reference has no such change."""
    built, rows, seen, changed = on_rank.built(), Rows.of_this_rank(), {}, set()
    before, optimizer = local_state.local_tensors(), port_optimizer(schedule.learning_rate)
    with on_rank.following(routing):
        for number, name in enumerate(schedule.batches, 1):
            if resume and number > 1:
                with on_rank.shared_folder() as folder:
                    built.port.save(built.model, optimizer, folder)
                    torch.distributed.barrier()
                    on_rank.build(built.case)
                    built, optimizer = on_rank.built(), port_optimizer(schedule.learning_rate)
                    built.port.load(built.model, optimizer, folder)
            optimizer.zero_grad()
            without_gradients(built.model, rows, name)  # which may leave a copy of the weights behind
            with buffers_kept(built.model) as changed_now:
                train(built.model, rows, name)
                for weight, parameter in local_state.at_rest(built.model).named_parameters():
                    if weight in added and parameter.grad is not None:
                        parameter.grad.zero_()
                if schedule.max_norms:
                    seen[NORM.format(number)] = clipped_norm(schedule.max_norms[number - 1])
                every_gradient(local_state.at_rest(built.model))
                optimizer.step()
            changed |= changed_now
        seen.update(_outputs_afterwards(built.model, rows, schedule))
    pairs = ((name, before[name].values, after.values) for name, after in local_state.local_tensors().items())
    updates = {
        name: new.double() - old.double() for name, old, new in pairs if old is not None and new is not None
    }
    return Steps(seen, updates, changed)


def clipped_norm(max_norm: float) -> Tensor:
    built = on_rank.built()
    return plain_copy(torch.as_tensor(whole(built.port.clip_gradients(built.model, max_norm))).squeeze())


def port_optimizer(learning_rate: float) -> torch.optim.Optimizer:
    built = on_rank.built()
    factors = dict(built.port.rescaled_weights(built.model))
    return _optimizer(local_state.at_rest(built.model), learning_rate, factors)


def _outputs_afterwards(model: nn.Module, rows: Rows, schedule: Schedule) -> dict[str, Tensor]:
    """They show a copy of a weight that the optimizer does not reach."""
    results = without_gradients(model, rows, schedule.batches[0])
    return {f"{name} after the steps": plain_copy(tensor) for name, tensor in results.items()}


def _optimizer(model: nn.Module, learning_rate: float, factors: dict[str, float]) -> torch.optim.Optimizer:
    by_factor: dict[float, list[nn.Parameter]] = {}
    for name, parameter in model.named_parameters():
        by_factor.setdefault(factors.get(name, 1), []).append(parameter)
    groups = [{"params": group, "lr": learning_rate * factor**2} for factor, group in by_factor.items()]
    return torch.optim.SGD(groups, momentum=_MOMENTUM, foreach=False)
