"""The loss as trainers ask for it, on batches in which some ranks have no label."""

import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from conformance.families.batches import IGNORED, Batch, make_batch
from conformance.families.features import TRAINER_LOSS
from conformance.families.heads import Head
from conformance.families.signatures import is_decoder_only
from conformance.families.subject import Subject
from conformance.judge.programs import Program, judge_program
from conformance.judge.shard_maps import Holdings
from conformance.judge.trial import Trial
from conformance.reference.expectations import exact_reference, remembered
from conformance.worker.rows import Rows

_BATCH = "partly unlabelled"
# A trainer counts the labels of the step's other batches too.
_LABELS_ELSEWHERE = 5


def judge(trial: Trial, holdings: Holdings) -> None:
    if not trial.asks_for(TRAINER_LOSS):
        return
    subject = trial.case.subject
    keywords = "shift_labels= and " * is_decoder_only(subject) + "num_items_in_batch="
    parameters = inspect.signature(holdings.reference.forward).parameters.values()
    takes_them = any(each.kind is each.VAR_KEYWORD for each in parameters)
    if takes_them and subject.family.head is not Head.CAUSAL_LM:
        takes_them = remembered(subject, "heeds the count", partial(_heeds_the_count, subject))
    if not takes_them:
        trial.notes.append(f"the reference takes no {keywords}, so the port was not asked to")
        return
    with trial.unless_declined(TRAINER_LOSS, f"loss with {keywords}"):
        judge_program(trial, Program(f"a call with {keywords}", _call, (_BATCH,)), holdings)


@torch.no_grad()
def _heeds_the_count(subject: Subject) -> bool:
    """Many take any keyword and still return their own mean, which is NaN on a rank with no label."""
    model = exact_reference(subject)
    batch = Rows(subject, 0, 1).batch(_BATCH, model)
    first, second = (model(**_with_count(batch, count)).loss for count in (1, 2))
    return bool(first.isclose(2 * second))


def _call(model: nn.Module, rows: Rows, name: str) -> dict[str, Tensor]:
    batch = rows.batch(name, model)
    targets = [make_batch(rows.subject, name, shard).targets for shard in range(rows.shards)]
    count = sum(int((own != IGNORED).sum()) for own in targets if own is not None) + _LABELS_ELSEWHERE
    return {"loss": rows.train_on_own_loss(model, _with_count(batch, count))}


def _with_count(batch: Batch, count: int) -> dict[str, Any]:
    """A decoder's `labels` only turn the loss on, so a port that shifts them for its targets is found out."""
    assert batch.targets is not None
    labels = {"labels": batch.targets}
    if batch.shifts_labels:
        labels = {"labels": batch.inputs["input_ids"], "shift_labels": batch.targets}
    return batch.inputs | labels | {"num_items_in_batch": torch.tensor(count).to(batch.targets)}
