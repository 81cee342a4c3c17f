"""A training step with dropout on. Each has a newly built port, so one seeding gives the same masks."""

import contextlib
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from conformance.families.batches import batch_names
from conformance.families.reference import build_reference
from conformance.families.subject import Subject
from conformance.findings import Refusal
from conformance.judge import slopes
from conformance.plan.cases import Case
from conformance.reference.routing import Routing
from conformance.worker import local_state, on_rank
from conformance.worker.masks import MaskRecorder, Masks
from conformance.worker.rows import Rows


@dataclass
class Pass:
    loss: slopes.Loss
    gradients: dict[str, Tensor | None]
    masks: Masks
    routing: Routing | None = None
    is_checkpointed: bool = False


def batch_name(subject: Subject) -> str:
    """A port may take other paths with a mask and without."""
    names = batch_names(subject)
    wanted = "right-padded" if subject.variant.odd_lengths else "unmasked"
    return wanted if wanted in names else names[0]


def first_pass(case: Case, routes: bool) -> Pass:
    on_rank.build_from(case, build_reference(case.subject))
    routing = Routing() if routes else None
    with routing.recording() if routing else contextlib.nullcontext():
        return Pass(*_train(), routing=routing)


@torch.no_grad()
def masks_of_the_next_call() -> Masks:
    model, rows = on_rank.built().model, Rows.of_this_rank()
    inputs = rows.batch(batch_name(rows.subject), model).inputs
    with MaskRecorder() as recorder:
        rows.call(model, inputs, training=True)
    return recorder.masks


def second_pass(case: Case, weights: dict[str, Tensor], routings: list[Routing | None]) -> Pass:
    """From other weights, and with activation checkpointing if the model and the port take that."""

    def build(with_checkpointing: bool) -> bool:
        reference: Any = build_reference(case.subject)
        reference.load_state_dict(weights, strict=False)
        with_checkpointing &= getattr(reference, "supports_gradient_checkpointing", False)
        if with_checkpointing:
            reference.activation_checkpointing_enable()
        on_rank.build_from(case, reference)
        return with_checkpointing

    try:
        is_checkpointed = build(with_checkpointing=True)
    except Refusal:
        is_checkpointed = build(with_checkpointing=False)
    with slopes.routed_as(routings[torch.distributed.get_rank()]):
        return Pass(*_train(), is_checkpointed=is_checkpointed)


def _train() -> tuple[slopes.Loss, dict[str, Tensor | None], Masks]:
    rows = Rows.of_this_rank()
    with MaskRecorder() as recorder:
        loss = slopes.train(on_rank.built().model, rows, batch_name(rows.subject))
    return loss, local_state.take_gradients(), recorder.masks
