"""Training with dropout on. No port's masks are the reference's, so this judges what holds for any masks."""

from dataclasses import replace
from functools import partial

import torch

from conformance.checks.dropout import passes, rules
from conformance.checks.dropout.slope import Slope
from conformance.checks.step.training import train
from conformance.families.subject import Subject
from conformance.findings import Failure, Skip
from conformance.judge.programs import Program, judge_program
from conformance.judge.shard_maps import Holdings, shard_map
from conformance.judge.trial import Trial
from conformance.ports.declaration import EITHER_SEEDING
from conformance.reference.expectations import exact_reference, remembered
from conformance.reference.precision import at_least_float32
from conformance.reference.routing import Routing
from conformance.worker.masks import LEAST_ELEMENTS, MaskRecorder
from conformance.worker.rows import Rows

# By whether the ranks share a seed.
_SEEDINGS = {False: "a seed for each rank", True: "one seed on all ranks"}
# A kink in the loss, as a router makes, may lie on one side. So a miss is tried again on the other.
_DIRECTIONS = (-1.0, 0.25)


def run(trial: Trial) -> None:
    with trial.on_subject(subject := at_least_float32(trial.case.subject), "in float32"):
        noisy = replace(subject, has_dropout=True)
        shapes, routes = remembered(subject, "dropout", partial(_masks_of_reference, noisy))
        if not shapes:
            raise Skip(f"the model has no dropout, or none on {LEAST_ELEMENTS} values at once")
        holdings = shard_map(trial)
        with trial.on_subject(noisy, "with dropout"), trial.unless_declined(EITHER_SEEDING, "dropout"):
            wrong = {
                seeding: failure
                for shares_a_seed, seeding in _SEEDINGS.items()
                if (failure := _failure(trial, holdings, shares_a_seed, shapes, routes))
            }
            if len(wrong) == len(_SEEDINGS) or (wrong and EITHER_SEEDING in trial.offers):
                # A fault that needs no dropout is easier to follow without.
                with trial.on_subject(subject, "without dropout"):
                    trial.build_port()
                    judge_program(trial, Program("a step", train, (passes.batch_name(subject),)), holdings)
                raise _joined(wrong)
            for right in (each for each in _SEEDINGS.values() if wrong and each not in wrong):
                trial.notes.append(f"the port's dropout is right only with {right}")


def _masks_of_reference(subject: Subject) -> tuple[set[torch.Size], bool]:
    """Their shapes, and whether the model routes."""
    model, rows, routing = exact_reference(subject).train(), Rows(subject, 0, 1), Routing()
    inputs = rows.batch(passes.batch_name(subject), model).inputs
    with torch.no_grad(), routing.recording(), MaskRecorder() as recorder:
        model(**inputs)
    return {each.mask.shape for each in recorder.masks.applied}, bool(routing.choices)


def _failure(
    trial: Trial, holdings: Holdings, shares_a_seed: bool, shapes: set[torch.Size], routes: bool
) -> Failure | None:
    """A crash or a hang is raised, since no seeding excuses it."""
    first = trial.fetch(passes.first_pass, trial.case, shares_a_seed, routes)
    if not any(each.masks.applied for each in first) and (failure := _without_masks(trial, first)):
        return failure
    gradients, failure = _by_the_rules(trial, holdings, first, shapes)
    for direction in () if failure else _DIRECTIONS:
        slope = Slope(trial, holdings, first, gradients, direction)
        second = trial.fetch(passes.second_pass, trial.case, shares_a_seed, slope.moved)
        if not second[0].is_checkpointed:
            trial.notes.append("dropout was not judged with activation checkpointing, which is not to be had")
        moved_gradients, failure = _by_the_rules(trial, holdings, second, shapes)
        if failure or not (failure := slope.failure(second, moved_gradients)):
            break
    return failure


def _by_the_rules(
    trial: Trial, holdings: Holdings, by_rank: list[passes.Pass], shapes: set[torch.Size]
) -> tuple[dict[str, torch.Tensor], Failure | None]:
    try:
        rules.require_the_forward_masks(by_rank)
        gradients = rules.whole_gradients(trial, holdings, by_rank)
        rules.require_own_masks(trial, by_rank, shapes)
    except Failure as failure:
        return {}, failure
    return gradients, None


def _without_masks(trial: Trial, first: list[passes.Pass]) -> Failure | None:
    """A fused kernel hides its masks, but its next call gives other outputs."""
    again = trial.fetch(passes.outputs_again)
    same = [
        own[name].equal(tensor)
        for each, own in zip(first, again, strict=True)
        for name, tensor in each.outputs.items()
    ]
    if same and all(same):
        message = (
            "dropout is on, but the port draws no mask: two calls in training mode give the same outputs"
        )
        return Failure("value", "dropout", range(len(first)), message)
    trial.notes.append("the port's dropout masks can't be seen, so only its replicas were compared")
    return None


def _joined(wrong: dict[str, Failure]) -> Failure:
    (seeding, first), *others = ((seeding, failure.finding) for seeding, failure in wrong.items())
    lines = [first.message, f"that is with {seeding}"]
    for seeding, other in others:
        headline = other.message.partition("\n")[0]
        lines.append(f"with {seeding}: {'the same' if other.message == first.message else headline}")
    return Failure(first.kind, first.where, first.ranks, "\n".join(lines))
