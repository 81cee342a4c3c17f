"""The parameters after two optimizer steps, the norms where the port clips, and the logits that follow."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from conformance.checks.forward import without_gradients
from conformance.checks.step import added_gradients, clipping, drift, master_weights, own_gradients, training
from conformance.checks.step.schedules import Schedule, schedule_for, train
from conformance.checks.step.training import NORM
from conformance.compare.verdicts import compare_output, misfits, update_failure
from conformance.families.features import CLIPPING
from conformance.findings import Failure, Skip
from conformance.judge import added_weights
from conformance.judge.locating import locate_forward
from conformance.judge.locating.port_names import with_port_name
from conformance.judge.programs import Key, Program, judge_program, replay_of
from conformance.judge.shard_maps import Holdings, build_and_map
from conformance.judge.trial import Trial
from conformance.reference.expectations import Expectations, expect, remembered
from conformance.worker import on_rank


def run(trial: Trial, *, resume: bool = False) -> None:
    """With `resume`, the port is saved after the first step, and a new one loads that."""
    steps_itself = "optimizer_step" in trial.hooks
    if trial.hides_its_state and not steps_itself:
        raise Skip("the port keeps its own weights or gradients, but has no optimizer_step method")
    holdings = build_and_map(trial)
    added_weights.judge_start(trial, holdings)
    if not steps_itself and any(trial.pool.run(_has_an_optimizer)):
        trial.notes.append("the model has an optimizer, which was not judged: the port has no optimizer_step")
    changed_buffers: set[str] = set()
    if holdings.added and trial.hides_its_state:
        if resume:
            raise Skip("the port's optimizer moves weights that the reference lacks")
        trial.notes.append(
            "the port's optimizer moves added weights, so its steps were held to its own gradients"
        )
        own_gradients.judge(trial, holdings)
    elif schedule := _schedule(trial, holdings):
        if steps_itself:
            trial.case = replace(trial.case, optimizer=schedule.settings)
            trial.build_port()
        changed_buffers = _judge_steps(trial, holdings, schedule, resume)
    if not resume and (holdings.added or changed_buffers):
        drift.judge(trial, holdings, changed_buffers)
    if not resume and holdings.added and not trial.hides_its_state:
        added_gradients.judge(trial, holdings)


def _has_an_optimizer() -> bool:
    return hasattr(getattr(on_rank.built().model, "optimizer", None), "step")


def _schedule(trial: Trial, holdings: Holdings) -> Schedule | None:
    subject, steps_itself = trial.case.subject, "optimizer_step" in trial.hooks
    clips = trial.asks_for(CLIPPING) and (steps_itself or "clip_gradients" in trial.hooks)
    if trial.asks_for(CLIPPING) and not clips:
        trial.notes.append("the port has no clip_gradients method, so its steps ran without clipping")
    key = (trial.case.mesh.data_shards, clips, holdings.frozen_by_the_port, steps_itself)
    return remembered(subject, ("schedule", *key), lambda: schedule_for(subject, *key))


def _judge_steps(trial: Trial, holdings: Holdings, schedule: Schedule, resume: bool) -> set[str]:
    """Returns the buffers that training changed."""
    expected, results = trial.run_beside(
        partial(_expect, trial, holdings, schedule),
        lambda truth: truth.routing,
        training.on_port,
        schedule,
        holdings.added,
        resume,
    )
    during = "two optimizer steps" if schedule.steps[1:] else "one optimizer step"
    during = "a run resumed from a checkpoint" if resume else during

    def compare_outputs(names: Iterable[Key]) -> None:
        for shard, name in names:
            found = trial.outputs_of_shard(shard or 0, name, [each.outputs for each in results])
            compare_output(name, found, expected.tensors[shard, name], during)
            trial.relies_on(expected.tensors[shard, name])

    # A port's own step need not return the norm.
    hidden = {NORM.format(1), NORM.format(2)}.difference(*(each.outputs for each in results))
    outputs = [(shard, name) for shard, name in expected.tensors if shard is not None and name not in hidden]
    updates = {name: tensor for (shard, name), tensor in expected.tensors.items() if shard is None}
    moved = [each.updates for each in results]
    wrong = misfits(moved, holdings.pieces, updates, "updates")
    try:
        compare_outputs(key for key in outputs if key[1] == NORM.format(1))
    except Failure as failure:
        _judge_gradients(trial, holdings, schedule)
        raise clipping.explained(trial, holdings, schedule, failure) from None
    if wrong:
        worst = with_port_name(update_failure(wrong, len(updates), during), holdings)
        raise worst if resume else _explained_update(trial, holdings, schedule, moved, worst)
    compare_outputs(key for key in outputs if key[1] == NORM.format(2))
    if trial.case.subject.has_master_weights:
        trial.relies_on_most(updates.values())
        master_weights.require_fresh_copies(trial, holdings, moved, schedule.first_batch)
    try:
        compare_outputs(outputs)
    except Failure as failure:
        afterwards = Program(during, without_gradients, (schedule.first_batch,))
        observe = partial(training.on_reference, trial.case.subject, trial.case.mesh.data_shards, schedule)
        replay = replace(replay_of(trial, afterwards, failure), catch_up=observe)
        raise locate_forward(trial, replay, failure) from None
    return {name for each in results for name in each.changed_buffers}


def _explained_update(
    trial: Trial, holdings: Holdings, schedule: Schedule, updates: list[dict[str, Tensor]], failure: Failure
) -> Failure:
    """By the second step, one wrong weight has made all others wrong. So the first is tried alone."""
    if trial.case.subject.has_master_weights and master_weights.is_left_rounded(
        failure.finding.where, holdings, updates
    ):
        failure.with_line("it holds only bfloat16 numbers: its master weight is rounded, or there is none")
    if schedule.steps[1:]:
        _judge_gradients(trial, holdings, schedule)
        trial.build_port()
        _judge_steps(trial, holdings, replace(schedule, steps=schedule.steps[:1]), resume=False)
        if "optimizer_step" in trial.hooks:
            clipped = "clipping, " if schedule.settings.max_norm else ""
            failure.with_line(
                f"the first step is right; the second needs {clipped}momentum and cleared gradients"
            )
    return failure


def _expect(trial: Trial, holdings: Holdings, schedule: Schedule) -> Expectations[Key]:
    subject, shards = trial.case.subject, trial.case.mesh.data_shards

    def compute() -> Expectations[Key]:
        expected = expect(subject, partial(training.on_reference, subject, shards, schedule), lazily=True)
        for name, weight in holdings.reference.named_parameters():
            # Each step rounds the stored weight, however little it moves it.
            stored = torch.float32 if subject.has_master_weights else weight.dtype
            step = torch.finfo(stored).eps * float(weight.detach().abs().max())
            expected.tensors[None, name].floor = len(schedule.steps) * step
        return expected

    return remembered(subject, (shards, schedule), compute)


def _judge_gradients(trial: Trial, holdings: Holdings, schedule: Schedule) -> None:
    """If these are wrong already, that is the finding."""
    trial.build_port()
    for step in schedule.steps:
        title = f"the {' and '.join(step.batches)} batch{'es' if step.batches[1:] else ''} of a step"
        judge_program(trial, Program(title, train, step.batches), holdings)
