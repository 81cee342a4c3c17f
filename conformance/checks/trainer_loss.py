"""The loss as trainers ask for it, on batches in which some ranks have no label."""

import inspect

import torch
from torch import Tensor, nn

from conformance.families.batches import IGNORED, make_batch
from conformance.families.features import TRAINER_LOSS
from conformance.judge.programs import Program, judge_program
from conformance.judge.shard_maps import Holdings
from conformance.judge.trial import Trial
from conformance.worker.rows import Rows

_KEYWORDS = "shift_labels= and num_items_in_batch="
# A trainer counts the labels of the step's other batches too.
_LABELS_ELSEWHERE = 5


def judge(trial: Trial, holdings: Holdings) -> None:
    if not trial.asks_for(TRAINER_LOSS):
        return
    parameters = inspect.signature(holdings.reference.forward).parameters.values()
    if not any(each.kind is each.VAR_KEYWORD for each in parameters):
        trial.notes.append(f"the reference takes no {_KEYWORDS}, so the port was not asked to")
        return
    with trial.unless_declined(TRAINER_LOSS, f"loss with {_KEYWORDS}"):
        judge_program(trial, Program(f"a call with {_KEYWORDS}", _call, ("partly unlabelled",)), holdings)


def _call(model: nn.Module, rows: Rows, name: str) -> dict[str, Tensor]:
    """`labels` only turn the loss on. They are not the targets, so a port that shifts them is found out."""
    batch = rows.batch(name, model)
    targets = [make_batch(rows.subject, name, shard).targets for shard in range(rows.shards)]
    count = sum(int((own != IGNORED).sum()) for own in targets if own is not None) + _LABELS_ELSEWHERE
    ids = batch.inputs["input_ids"]
    labels = {"labels": ids, "shift_labels": batch.targets, "num_items_in_batch": torch.tensor(count).to(ids)}
    return {"loss": rows.train_on_own_loss(model, batch.inputs | labels)}
