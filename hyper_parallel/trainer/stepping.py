"""The Trainer's steps on a mesh: it weighs the replicas' losses, keeps logits split and overlaps stages."""

import functools
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import islice
from typing import Any

import torch
import transformers
from accelerate.utils import convert_to_fp32
from accelerate.utils.memory import clear_device_cache
from torch import Tensor, nn

from hyper_parallel.core.direct import exchanging_directly
from hyper_parallel.distributed.common.agreement import Claim, agree
from hyper_parallel.distributed.common.state import ParallelState, without_peft
from hyper_parallel.distributed.common.wrapping import changed
from hyper_parallel.distributed.pipeline_parallel.schedule import run_pipeline
from hyper_parallel.distributed.pipeline_parallel.stage import Stage
from hyper_parallel.distributed.split_model.call_guard import CallGuard
from hyper_parallel.distributed.training.finishing import with_loss
from hyper_parallel.distributed.training.split_logits import SplitLogits
from hyper_parallel.distributed.training.train_step import averaging_over_replicas
from hyper_parallel.trainer.arguments import require_parallel
from hyper_parallel.trainer.loader import Deal
from hyper_parallel.trainer.shares import Share, averaged, shares_of

LossOfOutput = Callable[[Any], Tensor]


class Stepping(transformers.Trainer):
    accelerator: Any
    args: Any
    model: Any
    # The class whose `compute_loss` and `training_step` `_call_and_loss` stands for.
    _usual: type = transformers.Trainer

    def _wrap_steps(self) -> None:
        """On the instance, so that the wrappers also run around what a subclass overrides."""
        self._shares: deque[Share] = deque()
        self._waiting: list[tuple[Any, Share]] = []
        self._trained: Share | None = None
        self._evaluated: Share | None = None
        vars(self)["training_step"] = functools.partial(self._training_step, self.training_step)
        vars(self)["prediction_step"] = functools.partial(self._prediction_step, self.prediction_step)

    @property
    def _parallel(self) -> ParallelState:
        return require_parallel(self.model)

    def autocast_smart_context_manager(self, cache_enabled: bool | None = True) -> AbstractContextManager:
        return self.accelerator.autocast()

    def get_batch_samples(self, epoch_iterator: Iterator, num_batches: int, device: Any) -> tuple[list, Any]:
        """The count is left to `_training_step`, since each batch has its own."""
        self._parallel.require(CallGuard).changes.require_none(self.model)
        dealt = [(batch, self.accelerator.deal) for batch in islice(epoch_iterator, num_batches)]
        self.accelerator.deal, self._waiting = None, []
        self._shares = deque(self._shares_of(dealt))
        return [batch for batch, _ in dealt], None

    def _get_num_items_in_batch(self, batch_samples: list, device: Any) -> Tensor | None:
        """For `prediction_step`."""
        share = self._evaluated or self._shares_of([(batch, None) for batch in batch_samples])[0]
        return self._items(batch_samples[0], share)

    def _track_num_input_tokens(self, inputs: Any) -> None:
        with changed(self.accelerator, "deal", self._trained.deal if self._trained else None):
            super()._track_num_input_tokens(inputs)

    def _shares_of(self, dealt: list[tuple[Any, Deal | None]]) -> list[Share]:
        """A loss of the user's own may be a mean over rows, which weights by labels would bias."""
        by_labels = self._is_usual("compute_loss") and self.compute_loss_func is None
        return shares_of(
            self._parallel.topology, dealt, shifted=self._loss_shifts_labels, by_labels=by_labels
        )

    def _items(self, inputs: Any, share: Share) -> Tensor | None:
        is_taken = self.model_accepts_loss_kwargs or self.compute_loss_func is not None
        return share.items if is_taken and isinstance(inputs.get("labels"), Tensor) else None

    def _is_usual(self, method: str) -> bool:
        is_patched = method == "compute_loss" and method in vars(self)
        return getattr(type(self), method) is getattr(self._usual, method) and not is_patched

    def _reads_only_the_models_loss(self) -> bool:
        is_usual = self._is_usual("compute_loss") and self._is_usual("training_step")
        return is_usual and self.compute_loss_func is None and self.label_smoother is None

    def _training_step(self, step: Any, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Any:
        topology, stage = self._parallel.topology, self._parallel.get(Stage)
        if not self._shares:
            raise ValueError(
                "training_step got a batch that hyper_parallel.Trainer.get_batch_samples has not weighed; "
                "call that from your override, or use hyper_parallel.train_step in a loop of your own"
            )
        share = self._trained = self._shares.popleft()
        if stage and self._can_overlap(stage):
            self._waiting.append((inputs, share))
            is_last = self.accelerator.sync_gradients
            return averaged(topology, self._overlap(stage)) if is_last else share.items.new_zeros(())
        with (
            changed(self.accelerator, "deal", share.deal),
            changed(self.accelerator, "loss_weight", share.weight),
            self._logits(are_read=not self._reads_only_the_models_loss()),
            averaging_over_replicas(self.model, now=self.accelerator.sync_gradients or stage is not None),
        ):
            return averaged(topology, share.of(step(model, inputs, self._items(inputs, share))))

    def _prediction_step(
        self, step: Any, model: nn.Module, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> Any:
        (share,) = self._shares_of([(inputs, self.accelerator.deal)])
        is_unread = prediction_loss_only and self._reads_only_the_models_loss()
        is_unread = is_unread and self._is_usual("prediction_step") and not self._parallel.get(Stage)
        with changed(self, "_evaluated", share), self._logits(are_read=not is_unread):
            loss, *rest = step(model, inputs, prediction_loss_only, *args, **kwargs)
        return None if loss is None else averaged(self._parallel.topology, share.of(loss)), *rest

    @contextmanager
    def _logits(self, *, are_read: bool) -> Iterator[None]:
        """Logits that are read are whole, and in float32 as accelerate gives them. Others stay split."""
        with ExitStack() as stack:
            if logits := self._parallel.get(SplitLogits):
                stack.enter_context(self._split_or_whole(logits, are_read=are_read))
            if are_read and self.accelerator.native_amp:
                stack.enter_context(self.model.register_forward_hook(lambda *call: convert_to_fp32(call[2])))
            yield

    def _split_or_whole(self, logits: SplitLogits, *, are_read: bool) -> AbstractContextManager[None]:
        return logits.joined() if are_read else logits.kept()

    def _can_overlap(self, stage: Stage) -> bool:
        """A schedule calls the split model itself, so a wrapper around that must add nothing to a call."""
        adapters = getattr(self.model, "peft_config", {}).values()
        is_bare = without_peft(self.model) is stage.model and not any(
            each.is_prompt_learning or getattr(each, "alora_invocation_tokens", None) for each in adapters
        )
        return is_bare and self._reads_only_the_models_loss()

    def _call_and_loss(self, inputs: Any, items: Tensor | None) -> tuple[dict[str, Any], LossOfOutput]:
        """`compute_loss` in two halves: the call that all stages make, and what the last does with it."""
        return {**inputs, **({} if items is None else {"num_items_in_batch": items})}, _models_loss

    def _overlap(self, stage: Stage) -> Tensor:
        """Runs the step's batches as the microbatches of one schedule. Returns the sum of their losses."""
        state, waiting, self._waiting = self._parallel, self._waiting, []
        self.model.train()
        if (every := self.args.torch_empty_cache_steps) and self.state.global_step % every == 0:
            clear_device_cache()

        def check() -> tuple[list[dict[str, Any]], Claim]:
            calls = [
                self._microbatch(self._prepare_inputs(each), share, len(waiting)) for each, share in waiting
            ]
            for call in calls:
                stage.check(call)
            return calls, Claim(calls)

        calls, _ = agree(state.topology, "the batches", check)
        scaler, logits = self.accelerator.scaler, state.get(SplitLogits)
        scale = 1.0 if scaler is None else scaler.scale(torch.ones((), device=state.topology.device))
        with ExitStack() as stack:
            for context in (exchanging_directly(), state.require(CallGuard).already_checked()):
                stack.enter_context(context)
            stack.enter_context(self.compute_loss_context_manager())
            if logits:
                stack.enter_context(logits.kept())
            return run_pipeline(stage, calls, "1f1b", scale)

    def _microbatch(self, inputs: Any, share: Share, count: int) -> dict[str, Any]:
        """A schedule takes the mean of its losses. The Trainer sums those that are parts of the step's."""
        items = self._items(inputs, share)
        call, loss_of = self._call_and_loss(inputs, items)
        is_a_part = items is not None if self.loss_is_scaled_for_ga is None else self.loss_is_scaled_for_ga

        def weighted(output: Any) -> Tensor:
            with changed(self.accelerator, "deal", share.deal):
                return share.of(loss_of(output)) * (count if is_a_part else 1)

        return with_loss({**call, "use_cache": False}, weighted)


def _models_loss(output: Any) -> Tensor:
    if output.get("loss") is None:
        raise ValueError("the model returned no loss; the batches need labels")
    return output["loss"]
