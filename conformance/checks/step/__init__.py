"""The parameters after two optimizer steps, the norms where the port clips, and the logits that follow."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

import torch

from conformance.checks.forward import without_gradients
from conformance.checks.step import added_gradients, clipping, drift, training
from conformance.checks.step.training import NORM, Schedule
from conformance.compare.verdicts import compare_output, misfits, update_failure
from conformance.findings import Failure
from conformance.judge import added_weights
from conformance.judge.locating import locate_forward
from conformance.judge.programs import Key, Program, judge_program, replay_of
from conformance.judge.shard_maps import Holdings, build_and_map
from conformance.judge.trial import Trial
from conformance.reference.expectations import Expectations, expect, remembered


def run(trial: Trial, *, resume: bool = False) -> None:
    """With `resume`, the port is saved after the first step, and a new one loads that."""
    subject, shards = trial.case.subject, trial.case.mesh.data_shards
    holdings = build_and_map(trial)
    added_weights.judge_start(trial, holdings)
    clips = "clip_gradients" in trial.hooks
    if not clips:
        trial.notes.append("the port has no clip_gradients method, so its steps ran without clipping")
    key = (shards, clips, holdings.frozen_by_the_port)
    schedule = remembered(subject, ("schedule", *key), lambda: training.schedule_for(subject, *key))
    changed_buffers = _judge_steps(trial, holdings, schedule, resume) if schedule else set()
    if not resume and (holdings.added or changed_buffers):
        drift.judge(trial, holdings, changed_buffers)
    if not resume and holdings.added:
        added_gradients.judge(trial, holdings)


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
    during = "two optimizer steps" if schedule.batches[1:] else "one optimizer step"
    during = "a run resumed from a checkpoint" if resume else during

    def compare_outputs(names: Iterable[Key]) -> None:
        for shard, name in names:
            found = {rank: results[rank].outputs.get(name) for rank in trial.ranks_of_shard(shard or 0)}
            compare_output(name, found, expected.tensors[shard, name], during)
            trial.relies_on(expected.tensors[shard, name])

    outputs = [(shard, name) for shard, name in expected.tensors if shard is not None]
    updates = {name: tensor for (shard, name), tensor in expected.tensors.items() if shard is None}
    wrong = misfits([each.updates for each in results], holdings.pieces, updates, "updates")
    try:
        compare_outputs(key for key in outputs if key[1] == NORM.format(1))
    except Failure as failure:
        _judge_gradients(trial, holdings, schedule)
        raise clipping.explained(trial, holdings, schedule, failure) from None
    if wrong:
        # By the second step, one wrong weight has made all the others' gradients wrong.
        if schedule.batches[1:] and not resume:
            _judge_gradients(trial, holdings, schedule)
            trial.build_port()
            _judge_steps(trial, holdings, replace(schedule, batches=schedule.batches[:1]), resume)
        raise update_failure(wrong, len(updates), during)
    compare_outputs(key for key in outputs if key[1] == NORM.format(2))
    try:
        compare_outputs(outputs)
    except Failure as failure:
        afterwards = Program(during, without_gradients, schedule.batches[:1])
        observe = partial(training.on_reference, trial.case.subject, trial.case.mesh.data_shards, schedule)
        replay = replace(replay_of(trial, afterwards, failure), catch_up=observe)
        raise locate_forward(trial, replay, failure) from None
    return {name for each in results for name in each.changed_buffers}


def _expect(trial: Trial, holdings: Holdings, schedule: Schedule) -> Expectations[Key]:
    subject, shards = trial.case.subject, trial.case.mesh.data_shards

    def compute() -> Expectations[Key]:
        expected = expect(subject, partial(training.on_reference, subject, shards, schedule), lazily=True)
        for name, weight in holdings.reference.named_parameters():
            # Each step rounds the stored weight, however little it moves it.
            step = torch.finfo(weight.dtype).eps * float(weight.detach().abs().max())
            expected.tensors[None, name].floor = len(schedule.batches) * step
        return expected

    return remembered(subject, (shards, schedule), compute)


def _judge_gradients(trial: Trial, holdings: Holdings, schedule: Schedule) -> None:
    """If these are wrong already, that is the finding."""
    trial.build_port()
    for name in schedule.batches:
        judge_program(trial, Program(f"the {name} batch of a step", training.train, (name,)), holdings)
