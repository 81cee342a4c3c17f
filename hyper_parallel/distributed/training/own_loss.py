"""For a model whose loss is a mean over its own batch, whatever `num_items_in_batch` says."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from hyper_parallel.distributed.common.input_checks import IGNORED
from hyper_parallel.distributed.common.wrapping import Forward, changed, wrap_forward


class OwnLoss:
    """`kind` is the recipe's `loss`."""

    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._is_on = False

    def attach(self, model: nn.Module) -> None:
        wrap_forward(model, self._run)

    def count(self, labels: Tensor) -> int:
        if self._kind == "other":
            raise ValueError(
                "the model's loss is no mean over its labels, so train_step can't weigh the batches; "
                "call the model, and backward() on its loss"
            )
        return int(((labels[..., 1:] if self._kind == "mean_over_next_labels" else labels) != IGNORED).sum())

    @contextmanager
    def weighted(self) -> Iterator[None]:
        """Inside the block the loss is the sum over the labels, divided by `num_items_in_batch`."""
        with changed(self, "_is_on", True):
            yield

    def _run(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if not self._is_on:
            return forward(*args, **kwargs)
        total, count = kwargs.pop("num_items_in_batch"), self.count(kwargs["labels"])
        output = forward(*args, **kwargs)
        # Without labels the mean is NaN.
        output["loss"] = output.loss * (count / total) if count else output.loss.nan_to_num() * 0
        return output
