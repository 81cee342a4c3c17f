"""Runs the head so that each rank keeps only its own logits, and the model's loss on those."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard
from transformers.loss.loss_utils import ForCausalLMLoss

from hyper_parallel.core.collectives import own_shard, scale_gradient
from hyper_parallel.core.cuts import chunk_sizes
from hyper_parallel.distributed.common.random_streams import RandomStreams
from hyper_parallel.distributed.common.topology import Topology
from hyper_parallel.distributed.common.wrapping import Forward, as_keywords, changed, wrap_forward
from hyper_parallel.distributed.tensor_parallel.boundaries import JoinVocabulary
from hyper_parallel.distributed.training.split_loss import causal_lm_loss


def has_the_usual_loss(model: Any) -> bool:
    return model.loss_function is ForCausalLMLoss


class SplitLogits:
    """`join` is what makes the head's logits whole, where tp splits it."""

    def __init__(
        self,
        model: nn.Module,
        head: nn.Linear,
        topology: Topology,
        streams: RandomStreams,
        join: JoinVocabulary | None,
        *,
        stay_whole: bool = False,
    ) -> None:
        self._model, self._head, self._topology, self._join = model, head, topology, join
        self._own_head, self._streams = head, streams
        self._leave_random_branch: Callable[[], None] | None = None
        self._dims = {"cp": 1} if topology.size("cp") > 1 and not stay_whole else {}
        if join and topology.size("tp") > 1 and not stay_whole:
            self._dims["tp"] = 2
        self._mesh = topology.mesh[tuple(self._dims)] if self._dims else None
        self._is_on = False
        self._length = 0

    def use_adapted_head(self, wrapper: Any) -> None:
        """An adapter's layer around the head adds to its logits. None goes back to the head itself."""
        self._head = wrapper or self._own_head

    def use_for_calls_with_labels(self) -> None:
        wrap_forward(self._model, self._run_model)

    @contextmanager
    def kept(self, smoothing: float = 0.0) -> Iterator[None]:
        """Inside the block the logits are a DTensor. A loss of the user's own gets whole ones."""
        with ExitStack() as stack:
            if not self._is_on and has_the_usual_loss(self._model):
                stack.enter_context(changed(self, "_is_on", True))
                loss = partial(causal_lm_loss, smoothing=smoothing)
                stack.enter_context(changed(self._model, "loss_function", loss))
                if self._mesh:
                    stack.enter_context(self._head.register_forward_pre_hook(self._cut))
                    stack.enter_context(self._head.register_forward_hook(self._declare))
                if "tp" in self._dims:
                    stack.enter_context(changed(self._join, "is_on", False))
            yield

    def joined(self) -> AbstractContextManager[None]:
        """Inside the block a call with labels gives whole logits too."""
        return changed(self, "_is_on", True)

    def _run_model(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if as_keywords(forward, args, kwargs).get("labels") is None:
            return forward(*args, **kwargs)
        with self.kept():
            return forward(*args, **kwargs)

    def _cut(self, head: nn.Module, args: tuple[Tensor]) -> tuple[Tensor]:
        (hidden,) = args
        self._length = hidden.shape[1]
        for group in self._topology.groups("cp"):
            own = own_shard(hidden, 1, chunk_sizes(self._length, group.size()), group)
            hidden = scale_gradient(own, 1 / group.size())  # as in the layers, they count cp times
            self._leave_random_branch = self._streams.branch(0, ["cp"])  # for an adapter's dropout
        return (hidden,)

    def _declare(self, head: nn.Linear, args: Any, own: Tensor) -> DTensor:
        if leave := self._leave_random_branch:
            self._leave_random_branch = None
            leave()
        whole = torch.empty(len(own), self._length, head.out_features, device="meta")
        return DTensor.from_local(
            scale_gradient(own, self._topology.size("cp")),
            self._mesh,
            [Shard(dim) for dim in self._dims.values()],
            shape=whole.shape,
            stride=whole.stride(),
        )
