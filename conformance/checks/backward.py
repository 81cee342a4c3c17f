"""Every parameter's gradient: accumulated from a loss on the logits, then from the model's own loss."""

from itertools import groupby
from typing import Any

from torch import Tensor, nn

from conformance.checks.labelled_step import labelled_steps
from conformance.families.batches import batch_names
from conformance.families.reference import auxiliary_loss_options
from conformance.families.subject import BASE
from conformance.judge.programs import Program, judge_program
from conformance.judge.shard_maps import build_and_map
from conformance.judge.trial import Trial
from conformance.worker.rows import Rows, field_of

LEAVES_THE_PORT_UNCHANGED = True
_LABELLED = "right-padded"


def run(trial: Trial) -> dict[str, list[str]]:
    holdings = build_and_map(trial)
    names = batch_names(trial.case.subject)
    has_own_step = "train_step" in trial.hooks
    with_labels = _LABELLED in names and not has_own_step
    # The call with labels shows only a loss, and `forward` may have left all logits to this check.
    is_covered = with_labels and not trial.case.subject.variant.merges
    accumulated = tuple(name for name in names if name != _LABELLED or not is_covered)
    optional = ("",) if has_own_step else ()
    collectives = judge_program(
        trial,
        Program(f"{len(accumulated)} accumulated batches", _accumulate, accumulated, optional),
        holdings,
    )
    if with_labels:
        collectives = judge_program(
            trial, Program("a call with labels=", _with_labels, (_LABELLED,)), holdings
        )
    # A loss over replicas may mistake packed rows, so it meets them on any model.
    has_replicas = trial.case.mesh.data_shards > 1 and not trial.case.is_brief
    if with_labels and (trial.case.subject.variant == BASE or has_replicas):
        judge_program(trial, Program("packed rows with labels=", _with_labels, ("packed",)), holdings)
    for program in labelled_steps(trial) if _LABELLED in names and not trial.case.is_brief else ():
        judge_program(trial, program, holdings)
    own = [call for call in collectives if not any(file in call.caller for file in trial.port.bookkeeping)]
    schedule = groupby(f"{call.op}{call.place}" for call in own)
    return {"collectives": [f"{len(list(run))} x {call}" for call, run in schedule]}


def _accumulate(model: nn.Module, rows: Rows, *names: str) -> dict[str, Tensor]:
    batches, seen = {name: rows.batch(name, model) for name in names}, {}

    def watch(name: str, output: Any) -> None:
        for kind, tensor in rows.results(batches[name], output).items():
            seen[f"{kind} of the {name} batch"] = tensor.detach()

    rows.train(model, batches, watch)
    return seen


def _with_labels(model: nn.Module, rows: Rows, name: str) -> dict[str, Tensor]:
    batch = rows.batch(name, model)
    output = model.train()(**batch.inputs, labels=batch.labels, **auxiliary_loss_options(rows.subject))
    loss = field_of(output, "loss", ())
    loss.backward()
    rows.port.sync_gradients(model)
    return {"loss": loss}
