"""For a model whose loss is a mean over its own batch, whatever `num_items_in_batch` says."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from hyper_parallel.distributed.common.input_checks import IGNORED
from hyper_parallel.distributed.common.wrapping import Forward, changed, wrap_forward

# transformers' `loss_type` of the heads that take a mean over their labels.
CLASSIFIERS = ("ForSequenceClassification", "ForTokenClassification")


def count_labels(labels: Tensor) -> int:
    """Only a class can be ignored. A regression's target may be any number."""
    return labels.numel() if labels.is_floating_point() else int((labels != IGNORED).sum())


class OwnLoss:
    """`kind` is the recipe's `loss`."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self._is_on, self._smoothing = False, 0.0

    def attach(self, model: nn.Module) -> None:
        wrap_forward(model, self._run)

    def count(self, labels: Tensor) -> int:
        if self.kind == "other":
            raise ValueError(
                "the model's loss is not known to be a mean over its labels, so train_step can't weigh the "
                "batches; pass a loss_fn, or call the model, and backward() on its loss"
            )
        return count_labels(labels[..., 1:] if self.kind == "mean_over_next_labels" else labels)

    @contextmanager
    def weighted(self, smoothing: float) -> Iterator[None]:
        """Inside the block the loss is the sum over the labels, divided by `num_items_in_batch`."""
        with changed(self, "_is_on", True), changed(self, "_smoothing", smoothing):
            yield

    def _run(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if not self._is_on:
            return forward(*args, **kwargs)
        total, count = kwargs.pop("num_items_in_batch"), self.count(kwargs["labels"])
        output = forward(*args, **kwargs)
        # Without labels the mean is NaN.
        loss = output.loss * (count / total) if count else output.loss.nan_to_num() * 0
        if self._smoothing:
            loss = loss + self._smoothing / total * self._lead_of_the_labels(output.logits, kwargs["labels"])
        output["loss"] = loss
        return output

    def _lead_of_the_labels(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Smoothing adds to the cross-entropy its share of each label's logit less the mean logit."""
        if self.kind == "mean_over_next_labels":
            logits, labels = logits[..., :-1, :], labels[..., 1:]
        counted = logits[labels != IGNORED].to(torch.promote_types(logits.dtype, torch.float32))
        return (counted.gather(1, labels[labels != IGNORED][:, None].long())[:, 0] - counted.mean(1)).sum()
