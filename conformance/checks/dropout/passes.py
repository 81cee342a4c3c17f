"""A training step with dropout on. Each has a newly built port, so one seeding gives the same masks."""

import contextlib
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from conformance.families.batches import batch_names
from conformance.families.reference import build_reference
from conformance.families.subject import Subject
from conformance.findings import Refusal
from conformance.plan.cases import Case
from conformance.reference.routing import Routing
from conformance.worker import local_state, on_rank
from conformance.worker.masks import MaskRecorder, Masks
from conformance.worker.rows import Rows
from conformance.worker.tensors import plain_copy


@dataclass
class Pass:
    """`outputs` is empty, and `loss` None, on a rank where the port takes no loss from the judge."""

    outputs: dict[str, Tensor]
    loss: float | None
    gradients: dict[str, Tensor | None]
    masks: Masks
    routing: Routing | None
    is_checkpointed: bool


class Moved(NamedTuple):
    """Weights a little way from the reference's, and each rank's routing from before they moved."""

    weights: dict[str, Tensor]
    routings: list[Routing | None]


def batch_name(subject: Subject) -> str:
    """A port may take other paths with a mask and without."""
    names = batch_names(subject)
    wanted = "right-padded" if subject.variant.odd_lengths else "unmasked"
    return wanted if wanted in names else names[0]


def first_pass(case: Case, shares_a_seed: bool, routes: bool) -> Pass:
    on_rank.build_from(case, build_reference(case.subject), shares_a_seed=shares_a_seed)
    routing = Routing() if routes else None
    with routing.recording() if routing else contextlib.nullcontext():
        return _train(routing, is_checkpointed=False)


def second_pass(case: Case, shares_a_seed: bool, moved: Moved) -> Pass:
    """With activation checkpointing, if the model and the port take that."""

    def build(is_checkpointed: bool) -> bool:
        reference: Any = build_reference(case.subject)
        reference.load_state_dict(moved.weights, strict=False)
        if is_checkpointed := is_checkpointed and getattr(
            reference, "supports_gradient_checkpointing", False
        ):
            reference.activation_checkpointing_enable()
        on_rank.build_from(case, reference, shares_a_seed=shares_a_seed)
        return is_checkpointed

    try:
        is_checkpointed = build(is_checkpointed=True)
    except Refusal:
        is_checkpointed = build(is_checkpointed=False)
    routing = moved.routings[torch.distributed.get_rank()]
    # A token that changed its experts would make the loss jump. No score moves as far as float16 rounds it.
    with routing.following(torch.float16) if routing else contextlib.nullcontext():
        return _train(None, is_checkpointed)


def outputs_again() -> dict[str, Tensor]:
    return _train(None, is_checkpointed=False).outputs


def _train(routing: Routing | None, is_checkpointed: bool) -> Pass:
    model, rows = on_rank.built().model, Rows.of_this_rank()
    name, outputs, losses = batch_name(rows.subject), {}, []
    batch = rows.batch(name, model)

    @torch.no_grad()
    def watch(_: str, output: Any) -> None:
        results = rows.results(batch, output)
        outputs.update({kind: plain_copy(tensor) for kind, tensor in results.items()})
        losses.append(float(rows.loss_of(name, batch, results)))

    with MaskRecorder() as recorder:
        rows.train(model, {name: batch}, watch)
    loss = losses[0] if losses else None
    return Pass(outputs, loss, local_state.take_gradients(), recorder.masks, routing, is_checkpointed)
