"""Every parameter's gradient: accumulated from a loss on the logits, then from the model's own loss."""

from dataclasses import replace
from itertools import groupby
from typing import Any

from torch import Tensor, nn

from conformance.checks import trainer_loss
from conformance.checks.idle_axes import idle_axes, idle_failure, is_bookkeeping
from conformance.checks.labelled_step import labelled_steps
from conformance.families.batches import asked_or_unmasked, batch_names, is_asked
from conformance.families.features import LABELS
from conformance.families.reference import auxiliary_loss_options
from conformance.families.signatures import is_encoder_decoder
from conformance.families.subject import BASE
from conformance.judge import added_weights
from conformance.judge.programs import Program, judge_program
from conformance.judge.shard_maps import Holdings, build_and_map
from conformance.judge.trial import Trial
from conformance.ranks.journal import Call
from conformance.worker.rows import Rows

LEAVES_THE_PORT_UNCHANGED = True
_FEW_LABELS = "a batch in which some ranks have no label"


def run(trial: Trial) -> dict[str, list[str]]:
    holdings = build_and_map(trial)
    added_weights.judge_start(trial, holdings)
    case, names = trial.case, batch_names(trial.case.subject)
    has_labels = not case.subject.family.batch_builder
    labelled = asked_or_unmasked(case.subject, "right-padded")
    with_labels = has_labels and _takes_labels(trial)
    # The call with labels shows only a loss, and `forward` may have left all logits to this check.
    is_covered = with_labels and not case.subject.variant.merges and labelled == "right-padded"
    accumulated = tuple(name for name in names if name != labelled or not is_covered)
    first = _accumulating(trial, f"{len(accumulated)} accumulated batches", accumulated)
    collectives = journals = judge_program(trial, first, holdings)
    if with_labels:
        collectives = judge_program(
            trial, Program("a call with labels=", _with_labels, (labelled,)), holdings
        )
    if has_labels:
        _judge_further_losses(trial, holdings)
    _require_every_axis_used(trial, holdings, journals, first)
    trial.note_unreached_weights()
    own = [call for call in collectives[0] if not is_bookkeeping(trial, call)]
    schedule = groupby(f"{call.op}{call.place}" for call in own)
    return {"collectives": [f"{len(list(run))} x {call}" for call, run in schedule]}


def _takes_labels(trial: Trial) -> bool:
    return "train_step" not in trial.hooks and trial.asks_for(LABELS)


def _judge_further_losses(trial: Trial, holdings: Holdings) -> None:
    case = trial.case
    is_base = case.subject.variant == BASE
    # Under tp alone, no condition changes which rank has which labels.
    with_few_labels = not case.is_brief and (is_base or case.mesh.names != ["tp"])
    if not _takes_labels(trial):
        if with_few_labels:
            judge_program(trial, _accumulating(trial, _FEW_LABELS, ("partly unlabelled",)), holdings)
    else:
        # A loss over replicas may mistake packed rows, so it meets them on any model.
        if is_asked(case.subject, "packed") and (
            is_base or (case.mesh.data_shards > 1 and not case.is_brief)
        ):
            judge_program(trial, Program("packed rows with labels=", _with_labels, ("packed",)), holdings)
        if is_encoder_decoder(case.subject) and not case.is_brief:
            program = Program("labels= without decoder_input_ids=", _with_labels, ("labels alone",))
            judge_program(trial, program, holdings)
        if with_few_labels:
            judge_program(trial, Program(_FEW_LABELS, _with_labels, ("prompt-masked",)), holdings)
            trainer_loss.judge(trial, holdings)
    for program in () if case.is_brief else labelled_steps(trial):
        judge_program(trial, program, holdings)


def _require_every_axis_used(
    trial: Trial, holdings: Holdings, journals: list[list[Call]], program: Program
) -> None:
    """A port may leave whole what it can't divide, so `base` decides."""
    idle, subject = idle_axes(trial, holdings, journals), trial.case.subject
    if idle and subject.variant.conditions:
        with trial.on_subject(
            replace(subject, variant=subject.family.variants[0]),
            "base, after it has split nothing of this one",
        ):
            holdings = build_and_map(trial)
            on_base = replace(program, batches=tuple(batch_names(trial.case.subject)[:1]))
            trial.pool.run(on_base.run_on_port)
            idle = idle_axes(trial, holdings, trial.pool.journals())
        trial.build_port()
    if idle:
        raise idle_failure(trial, idle[0])


def _accumulating(trial: Trial, title: str, batches: tuple[str, ...]) -> Program:
    return Program(title, _accumulate, batches, optional=("",) if "train_step" in trial.hooks else ())


def _accumulate(model: nn.Module, rows: Rows, *names: str) -> dict[str, Tensor]:
    batches, seen = {name: rows.batch(name, model) for name in names}, {}

    def watch(name: str, output: Any) -> None:
        for kind, tensor in rows.results(batches[name], output).items():
            seen[f"{kind} of the {name} batch"] = tensor.detach()

    rows.train(model, batches, watch)
    return seen


def _with_labels(model: nn.Module, rows: Rows, name: str) -> dict[str, Tensor]:
    batch = rows.batch(name, model)
    inputs = {**batch.inputs, "labels": batch.labels, **auxiliary_loss_options(rows.subject)}
    return {"loss": rows.train_on_own_loss(model, inputs)}
