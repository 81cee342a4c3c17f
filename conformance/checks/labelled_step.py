"""`hyper_parallel.train_step`, beside the same objective written out on the reference."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from conformance.families.batches import IGNORED, Batch
from conformance.families.reference import auxiliary_loss_options, reference_config
from conformance.families.subject import Subject
from conformance.judge.programs import Program
from conformance.ports.hyper_parallel.port import LibraryPort
from conformance.worker.rows import Rows

# Of three lengths, and the longest neither first nor last.
_BATCHES = ("left-padded", "packed", "right-padded")
_SMOOTHING = 0.1


def library_step(subject: Subject, batches: tuple[str, ...] = _BATCHES) -> Program:
    how = " with GPipe and activation checkpointing" * subject.variant.odd_lengths
    return Program(f"hyper_parallel.train_step{how}", _step, batches)


def _step(model: Any, rows: Rows, *names: str) -> dict[str, Tensor]:
    model.train()
    if not isinstance(rows.port, LibraryPort):
        return {"loss": _on_reference(model, rows, names)}
    options: dict[str, Any] = {"label_smoothing": _SMOOTHING}
    if rows.subject.variant.odd_lengths and model.supports_gradient_checkpointing:
        options["schedule"] = "gpipe"
        model.activation_checkpointing_enable()
    batches = [rows.batch(name, model) for name in names]
    calls = [_call(rows.subject, batch) | {"labels": batch.labels} for batch in batches]
    return {"loss": rows.port.train_with_own_step(model, calls, **options)}


def _call(subject: Subject, batch: Batch) -> dict[str, Any]:
    return {**batch.inputs, **auxiliary_loss_options(subject), "use_cache": False}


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
            logits = output.logits[:, :-1][counted].double()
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
    return batch.targets[:, :-1]
