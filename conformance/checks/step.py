"""The parameters after two optimizer steps, the norms where the port clips, and the logits that follow."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from conformance.checks.forward import without_gradients
from conformance.compare.verdicts import compare_output, misfits, update_failure
from conformance.families.batches import batch_names
from conformance.families.subject import Subject
from conformance.families.weights import buffers_kept
from conformance.findings import Failure
from conformance.judge.locating import locate_forward
from conformance.judge.programs import Key, Program, record_backward_order, replay_of
from conformance.judge.shard_maps import build_and_map
from conformance.judge.trial import Trial
from conformance.reference.expectations import exact_reference, expect, remembered
from conformance.reference.routing import Routing
from conformance.worker import local_state, on_rank
from conformance.worker.rows import Rows
from conformance.worker.tensors import plain_copy, whole

# The 2-norm of an unclipped first update. Far above rounding, and too small to make the model chaotic.
_STEP_LENGTH = 0.5
_MOMENTUM = 0.5
_NORM = "gradient norm of step {}"


@dataclass(frozen=True)
class _Schedule:
    """A batch for each step. Plain SGD, since Adam would hide a constant factor."""

    batches: tuple[str, ...]
    learning_rate: float
    # One that fires, then one that must not.
    max_norms: tuple[float, float] | None


def run(trial: Trial, *, resume: bool = False) -> None:
    """With `resume`, the port is saved after the first step, and a new one loads that."""
    subject, shards = trial.case.subject, trial.case.mesh.data_shards
    holdings = build_and_map(trial)
    clips = "clip_gradients" in trial.hooks
    if not clips:
        trial.notes.append("the port has no clip_gradients method, so its steps ran without clipping")
    schedule = remembered(subject, ("schedule", shards, clips), lambda: _schedule(subject, shards, clips))
    observe = partial(_on_reference, subject=subject, shards=shards, schedule=schedule)
    expected, results = trial.run_beside(
        lambda: remembered(subject, (shards, schedule), lambda: expect(subject, observe, lazily=True)),
        lambda truth: truth.routing,
        _on_port,
        schedule,
        resume,
    )
    during = "a run resumed from a checkpoint" if resume else "two optimizer steps"

    def compare_outputs(names: Iterable[Key]) -> None:
        for shard, name in names:
            found = {rank: results[rank][0].get(name) for rank in trial.ranks_of_shard(shard or 0)}
            compare_output(name, found, expected.tensors[shard, name], during)
            trial.relies_on(expected.tensors[shard, name])

    outputs = [(shard, name) for shard, name in expected.tensors if shard is not None]
    updates = {name: tensor for (shard, name), tensor in expected.tensors.items() if shard is None}
    wrong = misfits([own_updates for _, own_updates in results], holdings.pieces, updates, "updates")
    compare_outputs(key for key in outputs if key[1] == _NORM.format(1))
    if wrong:
        raise update_failure(wrong, len(updates), during)
    compare_outputs(key for key in outputs if key[1] == _NORM.format(2))
    try:
        compare_outputs(outputs)
    except Failure as failure:
        afterwards = Program(during, without_gradients, schedule.batches[:1])
        replay = replace(replay_of(trial, afterwards, failure), catch_up=observe)
        raise locate_forward(trial, replay, failure) from None


def _schedule(subject: Subject, shards: int, clips: bool) -> _Schedule:
    batches = tuple(batch_names(subject)[-2:])
    model = exact_reference(subject)
    _average_gradients(model, subject, shards, batches[0])
    norm = float(torch.nn.utils.get_total_norm(_every_gradient(model)))
    return _Schedule(batches, _STEP_LENGTH / norm, (norm / 2, norm * 8) if clips else None)


def _average_gradients(model: nn.Module, subject: Subject, shards: int, name: str) -> None:
    model.zero_grad()
    for rows in (Rows(subject, shard, shards) for shard in range(shards)):
        _train(model, rows, name)
    for gradient in _every_gradient(model):
        gradient /= shards


def _train(model: nn.Module, rows: Rows, name: str) -> None:
    with buffers_kept(model):
        rows.train(model, {name: rows.batch(name, model)})


def _every_gradient(model: nn.Module) -> list[Tensor]:
    """An expert with no token may have none. The optimizer would pass it over, and lose its momentum."""
    for parameter in model.parameters():
        if parameter.requires_grad and parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
    return [parameter.grad for parameter in model.parameters() if parameter.grad is not None]


def _on_reference(model: nn.Module, subject: Subject, shards: int, schedule: _Schedule) -> dict[Key, Tensor]:
    seen: dict[Key, Tensor] = {}
    before = {name: parameter.detach().double().clone() for name, parameter in model.named_parameters()}
    finished, optimizer = record_backward_order(model), _optimizer(model, schedule, {})
    for number, name in enumerate(schedule.batches, 1):
        _average_gradients(model, subject, shards, name)
        if schedule.max_norms:
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), schedule.max_norms[number - 1])
            seen.update({(shard, _NORM.format(number)): norm for shard in range(shards)})
        optimizer.step()
    for shard in range(shards):
        outputs = _outputs_afterwards(model, Rows(subject, shard, shards), schedule)
        seen.update({(shard, name): tensor for name, tensor in outputs.items()})
    for name in {**finished, **before}:
        seen[None, name] = model.get_parameter(name).detach() - before[name]
    return seen


def _on_port(
    schedule: _Schedule, resume: bool, routing: Routing | None
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The outputs, and how far each local tensor moved."""
    built, rows, seen = on_rank.built(), Rows.of_this_rank(), {}
    before, optimizer = local_state.local_tensors(), _port_optimizer(schedule)
    with on_rank.following(routing):
        for number, name in enumerate(schedule.batches, 1):
            if resume and number > 1:
                with on_rank.shared_folder() as folder:
                    built.port.save(built.model, optimizer, folder)
                    torch.distributed.barrier()
                    on_rank.build(built.case)
                    built, optimizer = on_rank.built(), _port_optimizer(schedule)
                    built.port.load(built.model, optimizer, folder)
            optimizer.zero_grad()
            without_gradients(built.model, rows, name)  # which may leave a copy of the weights behind
            _train(built.model, rows, name)
            if schedule.max_norms:
                norm = whole(built.port.clip_gradients(built.model, schedule.max_norms[number - 1]))
                seen[_NORM.format(number)] = plain_copy(torch.as_tensor(norm).squeeze())
            _every_gradient(local_state.at_rest(built.model))
            optimizer.step()
        seen.update(_outputs_afterwards(built.model, rows, schedule))
    pairs = ((name, before[name].values, after.values) for name, after in local_state.local_tensors().items())
    return seen, {
        name: new.double() - old.double() for name, old, new in pairs if old is not None and new is not None
    }


def _outputs_afterwards(model: nn.Module, rows: Rows, schedule: _Schedule) -> dict[str, Tensor]:
    """They show a copy of a weight that the optimizer does not reach."""
    results = without_gradients(model, rows, schedule.batches[0])
    return {f"{name} after the steps": plain_copy(tensor) for name, tensor in results.items()}


def _port_optimizer(schedule: _Schedule) -> torch.optim.Optimizer:
    built = on_rank.built()
    return _optimizer(
        local_state.at_rest(built.model), schedule, dict(built.port.rescaled_weights(built.model))
    )


def _optimizer(model: nn.Module, schedule: _Schedule, factors: dict[str, float]) -> torch.optim.Optimizer:
    by_factor: dict[float, list[nn.Parameter]] = {}
    for name, parameter in model.named_parameters():
        by_factor.setdefault(factors.get(name, 1), []).append(parameter)
    groups = [
        {"params": group, "lr": schedule.learning_rate * factor**2} for factor, group in by_factor.items()
    ]
    return torch.optim.SGD(groups, momentum=_MOMENTUM, foreach=False)
