"""The same optimizer steps, on the reference and on a rank."""

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from conformance.checks.forward import without_gradients
from conformance.checks.step.optimizers import new_optimizer, take_step
from conformance.checks.step.schedules import Schedule, average_gradients, train
from conformance.families.subject import Subject
from conformance.families.weights import buffers_kept
from conformance.judge.programs import Key, record_backward_order
from conformance.reference.routing import Routing
from conformance.worker import local_state, on_rank
from conformance.worker.rows import Rows
from conformance.worker.tensors import plain_copy

NORM = "gradient norm of step {}"


class Steps(NamedTuple):
    """`updates` say how far each local tensor moved."""

    outputs: dict[str, Tensor]
    updates: dict[str, Tensor]
    changed_buffers: set[str]


def on_reference(subject: Subject, shards: int, schedule: Schedule, model: nn.Module) -> dict[Key, Tensor]:
    seen: dict[Key, Tensor] = {}
    parameters = dict(model.named_parameters())
    # These are the parameters themselves, unless those are narrower than master weights.
    least = torch.float32 if subject.has_master_weights else torch.bfloat16
    stepped = {
        name: each.detach().to(torch.promote_types(each.dtype, least)) for name, each in parameters.items()
    }
    before = {name: weight.double().clone() for name, weight in stepped.items()}
    finished, optimizer = record_backward_order(model), schedule.settings.sgd(stepped.values())
    for number, step in enumerate(schedule.steps, 1):
        for name, gradient in average_gradients(
            model, subject, shards, step, schedule.frozen_by_the_port
        ).items():
            stepped[name].grad = gradient.to(stepped[name].dtype)
        if step.max_norm:
            norm = torch.nn.utils.clip_grad_norm_(stepped.values(), step.max_norm)
            seen.update({(shard, NORM.format(number)): norm for shard in range(shards)})
        optimizer.step()
        for name, weight in stepped.items():
            parameters[name].detach().copy_(weight)
    for shard in range(shards):
        outputs = _outputs_afterwards(model, Rows(subject, shard, shards), schedule)
        seen.update({(shard, name): tensor for name, tensor in outputs.items()})
    for name in {**finished, **before}:
        seen[None, name] = stepped[name] - before[name]
    return seen


def on_port(schedule: Schedule, added: Collection[str], resume: bool, routing: Routing | None) -> Steps:
    """The `added` weights and the buffers are held still, since the reference has no such change."""
    built, rows, seen, changed = on_rank.built(), Rows.of_this_rank(), {}, set()
    before, optimizer = local_state.local_tensors(), new_optimizer(schedule.settings)
    with on_rank.following(routing):
        for number, step in enumerate(schedule.steps, 1):
            if resume and number > 1:
                with on_rank.shared_folder() as folder:
                    built.port.save(built.model, optimizer, folder)
                    torch.distributed.barrier()
                    on_rank.build(built.case)
                    built, optimizer = on_rank.built(), new_optimizer(schedule.settings)
                    built.port.load(built.model, optimizer, folder)
            without_gradients(
                built.model, rows, step.batches[0]
            )  # which may leave a copy of the weights behind
            with buffers_kept(built.model) as changed_now:
                train(built.model, replace(rows, loss_factor=step.loss_factor), *step.batches)
                for weight, parameter in local_state.at_rest(built.model).named_parameters():
                    if weight in added and parameter.grad is not None:
                        parameter.grad.zero_()
                if (norm := take_step(optimizer, step.max_norm)) is not None:
                    seen[NORM.format(number)] = norm
            changed |= changed_now
        seen.update(_outputs_afterwards(built.model, rows, schedule))
    pairs = ((name, before[name].values, after.values) for name, after in local_state.local_tensors().items())
    updates = {
        name: new.double() - old.double() for name, old, new in pairs if old is not None and new is not None
    }
    return Steps(seen, updates, changed)


def _outputs_afterwards(model: nn.Module, rows: Rows, schedule: Schedule) -> dict[str, Tensor]:
    """They show a copy of a weight that the optimizer does not reach."""
    results = without_gradients(model, rows, schedule.first_batch)
    return {f"{name} after the steps": plain_copy(tensor) for name, tensor in results.items()}
