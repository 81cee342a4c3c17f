"""Logits, in training mode and without gradients, on every kind of batch."""

import torch
from torch import Tensor, nn

from conformance.families.batches import batch_names
from conformance.judge.programs import Program, judge_program
from conformance.judge.trial import Trial
from conformance.worker.rows import Rows

LEAVES_THE_PORT_UNCHANGED = True


def run(trial: Trial) -> None:
    trial.build_port()
    # A port with a training step of its own need not show its logits there.
    is_left_to_backward = trial.case.beside_backward and "train_step" not in trial.hooks
    for name in batch_names(trial.case.subject):
        judge_program(trial, Program(f"the {name} batch without gradients", without_gradients, (name,)))
        if not is_left_to_backward:
            judge_program(trial, Program(f"the {name} batch in training mode", _in_training, (name,)))
    trial.note_unreached_weights()


@torch.no_grad()
def without_gradients(model: nn.Module, rows: Rows, name: str) -> dict[str, Tensor]:
    return _results(model, rows, name, training=False)


def _in_training(model: nn.Module, rows: Rows, name: str) -> dict[str, Tensor]:
    return _results(model, rows, name, training=True)


def _results(model: nn.Module, rows: Rows, name: str, *, training: bool) -> dict[str, Tensor]:
    batch = rows.batch(name, model)
    output = rows.call(model, batch.inputs, training=training)
    return {} if output is None else rows.results(batch, output)
