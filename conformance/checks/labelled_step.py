"""A port's `train_with_own_step`, beside the same objective written out on the reference."""

from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from conformance.families.batches import IGNORED, Batch, batch_names, is_asked
from conformance.families.heads import Head
from conformance.families.reference import auxiliary_loss_options, reference_config
from conformance.families.subject import Subject
from conformance.judge.programs import Program
from conformance.judge.trial import Trial
from conformance.ports.contract import hooks_of
from conformance.worker.rows import Rows

# Of several lengths, and the longest neither first nor last.
_BATCHES = ("left-padded", "packed", "right-padded", "partly unlabelled")
_SMOOTHING = 0.1


def labelled_steps(trial: Trial) -> list[Program]:
    """A model with odd lengths runs under activation checkpointing, and under pp with both schedules."""
    if "train_with_own_step" not in trial.hooks:
        return []
    how = " with activation checkpointing" if trial.case.subject.variant.odd_lengths else ""
    names = tuple(name for name in _BATCHES if is_asked(trial.case.subject, name))
    if trial.case.subject.family.head is Head.IMAGE_CLASSIFICATION:
        names = (*batch_names(trial.case.subject), *names)
    programs = [Program(f"train_with_own_step{how}", _step, names)]
    if trial.case.mesh.size("pp") > 1:
        programs.append(
            Program(f"train_with_own_step under GPipe{how}", _step_under_gpipe, names, same_as=programs[0])
        )
    return programs


def _step_under_gpipe(model: Any, rows: Rows, *names: str) -> dict[str, Tensor]:
    return _step(model, rows, *names, schedule="gpipe")


def _step(model: Any, rows: Rows, *names: str, **options: Any) -> dict[str, Tensor]:
    model.train()
    if "train_with_own_step" not in hooks_of(rows.port):
        return {"loss": _on_reference(model, rows, names)}
    batches = [rows.batch(name, model) for name in names]
    calls = [_call(rows.subject, batch) | {"labels": batch.labels} for batch in batches]
    with ExitStack() as stack:
        can_recompute = getattr(model, "supports_gradient_checkpointing", False)
        if rows.subject.variant.odd_lengths and can_recompute and not model.is_activation_checkpointing:
            model.activation_checkpointing_enable()
            stack.callback(model.disable_input_require_grads)
            stack.callback(model.activation_checkpointing_disable)
        return {"loss": rows.port.train_with_own_step(model, calls, label_smoothing=_SMOOTHING, **options)}


def _call(subject: Subject, batch: Batch) -> dict[str, Any]:
    uncached = {"use_cache": False} if subject.family.head.generates else {}
    return {**batch.inputs, **auxiliary_loss_options(subject), **uncached}


def _on_reference(model: nn.Module, rows: Rows, names: tuple[str, ...]) -> Tensor:
    """Leaves this shard's gradients, to be averaged with the others', and returns the loss of all shards."""
    shards = [Rows(rows.subject, shard, rows.shards) for shard in range(rows.shards)]
    batches = [(each.shard, each.batch(name, model)) for each in shards for name in names]
    count = sum(int((_targets(batch) != IGNORED).sum()) for _, batch in batches)
    coefficient = getattr(reference_config(rows.subject).get_text_config(), "router_aux_loss_coef", 0)
    parts = []
    for shard, batch in batches:
        with torch.set_grad_enabled(shard == rows.shard):
            output = model(**_call(rows.subject, batch))
            counted = _targets(batch) != IGNORED
            logits = _with_a_label(batch, output.logits)[counted].double()
            part = F.cross_entropy(
                logits, _targets(batch)[counted], reduction="sum", label_smoothing=_SMOOTHING
            )
            part = part / count
            if getattr(output, "aux_loss", None) is not None:
                part = part + coefficient * output.aux_loss / len(batches)
            if shard == rows.shard:
                (part * rows.shards).backward()
        parts.append(part.detach())
    return torch.stack(parts).sum()


def _targets(batch: Batch) -> Tensor:
    assert batch.targets is not None
    return _with_a_label(batch, batch.targets)


def _with_a_label(batch: Batch, by_position: Tensor) -> Tensor:
    """Labels that are shifted leave none for the last position."""
    return by_position[:, :-1] if batch.shifts_labels else by_position
