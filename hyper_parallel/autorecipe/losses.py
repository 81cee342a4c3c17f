"""Finds what a model's loss is the mean of, which `train_step` must know to weigh batches and ranks."""

import inspect
import math
from typing import Any

import torch
from torch import Tensor

from hyper_parallel.autorecipe.small_copy import SmallCopy
from hyper_parallel.distributed.training.own_loss import OwnLoss
from hyper_parallel.recipes.schema import Loss

_MEANS: tuple[Loss, ...] = ("mean_over_next_labels", "mean_over_labels")


@torch.no_grad()
def find_loss(copy: SmallCopy) -> tuple[Loss, dict[str, Any] | None]:
    """With a labelled batch, unless `train_step` can't take the model."""
    if "labels" not in inspect.signature(copy.model.forward).parameters:
        return "other", None
    for make in (copy.labelled, lambda: _with_row_labels(copy), lambda: _with_few_classes(copy)):
        try:
            kind = _kind(copy.model, batch := make())
        except Exception:  # labels of the wrong form fail in any way
            continue
        return kind, None if kind == "other" else batch
    return "other", None


def _with_row_labels(copy: SmallCopy) -> dict[str, Any]:
    copy.model.config.problem_type = None
    return {**copy.inputs, "labels": torch.arange(3) % copy.model.config.num_labels}


def _with_few_classes(copy: SmallCopy) -> dict[str, Any]:
    labels = copy.labelled()["labels"]
    return {**copy.inputs, "labels": labels.where(labels < 0, labels % copy.model.config.num_labels)}


def _kind(model: Any, batch: dict[str, Any]) -> Loss:
    whole, labels = float(model(**batch).loss), batch["labels"]
    if _takes_a_count(model, batch, whole):
        return "causal"
    parts = [
        {name: each[rows] if isinstance(each, Tensor) else each for name, each in batch.items()}
        for rows in (slice(1), slice(1, None))
    ]
    losses = [float(model(**part).loss) for part in parts]
    for kind in _MEANS[labels.ndim < 2 :]:
        counts = [OwnLoss(kind).count(part["labels"]) for part in parts]
        if math.isclose(
            sum(map(math.prod, zip(losses, counts, strict=True))), whole * sum(counts), rel_tol=2e-6
        ):
            return kind
    return "other"


def _takes_a_count(model: Any, batch: dict[str, Any], whole: float) -> bool:
    if not model.can_generate() or model.config.is_encoder_decoder:
        return False
    try:
        summed = float(model(**batch, num_items_in_batch=1).loss)
    except TypeError:
        return False
    return math.isclose(summed, whole * OwnLoss(_MEANS[0]).count(batch["labels"]), rel_tol=1e-4)
