"""Training with dropout on. No port's masks are the reference's, so this judges what holds for any masks."""

from dataclasses import replace
from functools import partial

import torch

from conformance.checks.dropout import passes, rules
from conformance.checks.forward import without_gradients
from conformance.checks.step.schedules import train
from conformance.families.subject import Subject
from conformance.findings import Failure, Skip
from conformance.judge.programs import Program, judge_program
from conformance.judge.shard_maps import Holdings, shard_map
from conformance.judge.slopes import DIRECTIONS, Slope
from conformance.judge.trial import Trial
from conformance.ports.declaration import EITHER_SEEDING
from conformance.reference.expectations import exact_reference, remembered
from conformance.reference.precision import at_least_float32
from conformance.reference.routing import Routing
from conformance.worker.masks import LEAST_ELEMENTS, MaskRecorder, Masks
from conformance.worker.module_names import own_names
from conformance.worker.module_watch import ModuleWatch
from conformance.worker.rows import Rows

# By whether the ranks share a seed.
_SEEDINGS = {False: "a seed for each rank", True: "one seed on all ranks"}


def run(trial: Trial) -> None:
    with trial.on_subject(subject := at_least_float32(trial.case.subject), "in float32"):
        noisy, batch = replace(subject, has_dropout=True), passes.batch_name(subject)
        masks, routes = remembered(subject, "dropout", partial(_masks_of_reference, noisy))
        if not masks.applied:
            raise Skip(f"the model has no dropout, or none on {LEAST_ELEMENTS} values at once")
        holdings = shard_map(trial)
        wrong = {}
        with (
            trial.on_subject(noisy, "with dropout"),
            trial.unless_declined(EITHER_SEEDING, "training with dropout"),
        ):
            for shares_a_seed, seeding in _SEEDINGS.items():
                trial.case = replace(trial.case, shares_a_seed=shares_a_seed)
                try:
                    _judge_seeding(trial, holdings, masks, routes)
                except rules.BrokenRule as failure:
                    wrong[seeding] = failure
        if len(wrong) == len(_SEEDINGS) or (wrong and EITHER_SEEDING in trial.offers):
            trial.build_port()  # a fault that needs no dropout is easier to follow without
            judge_program(trial, Program("a step", train, (batch,)), holdings)
            raise _joined(wrong)
        for right in (each for each in _SEEDINGS.values() if wrong and each not in wrong):
            trial.notes.append(f"the port's dropout is right only with {right}")


def _masks_of_reference(subject: Subject) -> tuple[Masks, bool]:
    """And whether the model routes."""
    try:
        model, rows, routing = exact_reference(subject).train(), Rows(subject, 0, 1), Routing()
    except ValueError as error:
        raise Skip(f"the model takes no dropout: {error}") from None
    inputs = rows.batch(passes.batch_name(subject), model).inputs
    watch = ModuleWatch(own_names(model))
    with torch.no_grad(), routing.recording(), MaskRecorder(watch.current) as recorder:
        model(**inputs)
    return recorder.masks, bool(routing.choices)


def _judge_seeding(trial: Trial, holdings: Holdings, of_reference: Masks, routes: bool) -> None:
    batch = passes.batch_name(trial.case.subject)
    first = trial.fetch(passes.first_pass, trial.case, routes)
    if not trial.case.shares_a_seed:  # no seeding changes this one
        judge_program(
            trial, Program("a call in eval mode, with dropout in the config", without_gradients, (batch,))
        )
    rules.require_masks_everywhere(trial, holdings, first, of_reference)
    gradients = rules.judge_pass(trial, holdings, first, of_reference)
    rules.require_new_masks(first, trial.pool.run(passes.masks_of_the_next_call))
    slope, problem = Slope(trial, [each.loss for each in first], gradients), None
    for direction in DIRECTIONS:
        rate = slope.rate(direction)
        weights = {
            name: each.detach() + rate * gradients[name]
            for name, each in holdings.reference.named_parameters()
        }
        second = trial.fetch(passes.second_pass, trial.case, weights, [each.routing for each in first])
        if not second[0].is_checkpointed:
            trial.notes.append(
                "the model or the port takes no activation checkpointing, so dropout ran without"
            )
        moved = rules.judge_pass(trial, holdings, second, of_reference)
        if not slope.is_visible or not rules.have_the_same_masks(first, second):
            break
        if not (problem := slope.problem(direction, [each.loss for each in second], moved)):
            return
    if problem and slope.holds_for_the_reference(batch):
        lines = [
            "under dropout, the gradients are not those of the loss",
            problem,
            "a backward pass may leave out a mask of the forward pass, or use another",
        ]
        raise rules.BrokenRule("value", "gradients", range(len(first)), "\n".join(lines))
    trial.notes.append("under dropout the gradients were compared between replicas, but not with the loss")


def _joined(wrong: dict[str, rules.BrokenRule]) -> Failure:
    (seeding, first), *others = ((seeding, failure.finding) for seeding, failure in wrong.items())
    lines = [first.message, f"that is with {seeding}"]
    for seeding, other in others:
        headline = other.message.partition("\n")[0]
        lines.append(f"with {seeding}: {'the same' if other.message == first.message else headline}")
    return Failure(first.kind, first.where, first.ranks, "\n".join(lines))
