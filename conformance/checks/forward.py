"""Logits, in training mode and without gradients, on every kind of batch."""

import torch
from torch import Tensor, nn

from conformance.driving.programs import Program, Rows, call_model, judge_program
from conformance.driving.trial import Trial
from conformance.families.batches import batch_names


def run(trial: Trial) -> None:
    trial.build_port()
    for name in batch_names(trial.case.subject):
        judge_program(trial, Program(f"the {name} batch without gradients", _without_gradients, (name,)))
        judge_program(trial, Program(f"the {name} batch in training mode", _in_training, (name,)))


def _in_training(model: nn.Module, rows: Rows, name: str) -> dict[str, Tensor]:
    return _real_logits(model.train(), rows, name)


@torch.no_grad()
def _without_gradients(model: nn.Module, rows: Rows, name: str) -> dict[str, Tensor]:
    return _real_logits(model.eval(), rows, name)


def _real_logits(model: nn.Module, rows: Rows, name: str) -> dict[str, Tensor]:
    batch = rows.batch(name)
    return {"logits": call_model(model, rows, batch).logits[batch.real]}
