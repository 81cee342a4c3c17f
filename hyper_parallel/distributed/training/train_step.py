"""One step's forward and backward passes, the same call on every mesh."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from hyper_parallel.core.direct import exchanging_directly
from hyper_parallel.distributed.common.state import state_of, without_peft
from hyper_parallel.distributed.common.topology import DATA_AXES
from hyper_parallel.distributed.data_parallel.fsdp_guards import recover
from hyper_parallel.distributed.data_parallel.precision import MixedPrecision
from hyper_parallel.distributed.pipeline_parallel.schedule import SCHEDULES, run_pipeline
from hyper_parallel.distributed.pipeline_parallel.stage import Stage
from hyper_parallel.distributed.split_model.call_guard import CallGuard
from hyper_parallel.distributed.training.batch_checks import agreed_calls
from hyper_parallel.distributed.training.finishing import finished, with_loss
from hyper_parallel.distributed.training.own_loss import OwnLoss
from hyper_parallel.distributed.training.split_logits import SplitLogits, has_the_usual_loss
from hyper_parallel.distributed.weights.local_view import summing_small_gradients_at_the_end

Batch = Mapping[str, Any]
LossFunction = Callable[..., Tensor]


def train_step(
    model: nn.Module,
    batches: Batch | Iterable[Batch],
    *,
    loss_fn: LossFunction | None = None,
    label_smoothing: float = 0.0,
    schedule: str = "1f1b",
    scaler: torch.amp.GradScaler | None = None,
) -> Tensor:
    """Adds the gradients of one step to `.grad`, and returns its loss, the same on every rank.

    `batches` are this rank's: the model's keyword arguments, `labels` among them. The loss is the mean over
    the labels of all batches and all data-parallel ranks, plus the mean of any auxiliary loss. Under pp each
    batch is a microbatch, and `schedule` is "1f1b" or "gpipe". With a `scaler` the gradients are scaled, and
    the returned loss is not.

    `loss_fn(outputs, labels, num_items_in_batch=...)` takes the place of the model's loss. It gets whole
    logits, and returns its sum over the labels, divided by `num_items_in_batch`.
    """
    model = without_peft(model)
    state = state_of(model)
    own_loss = state.get(OwnLoss) if state else None
    if state is None:
        raise ValueError(f"model={type(model).__name__} is no model that parallelize has returned")
    if loss_fn is None and not (own_loss or hasattr(model, "prepare_inputs_for_generation")):
        raise ValueError(f"model={type(model).__name__} is no language model or classifier; pass a loss_fn")
    if loss_fn is not None and not callable(loss_fn):
        raise ValueError(f"loss_fn={loss_fn!r} is no function")
    if loss_fn is not None and label_smoothing:
        raise ValueError(f"label_smoothing={label_smoothing!r} can't apply to a loss_fn")
    if schedule not in SCHEDULES:
        raise ValueError(f"schedule={schedule!r} is not one of {', '.join(SCHEDULES)}")
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing={label_smoothing!r} is not between 0 and 1")
    if label_smoothing and not has_the_usual_loss(model) and not own_loss:
        raise ValueError(f"label_smoothing={label_smoothing!r} can't apply to the model's own loss_function")
    if scaler is not None and not isinstance(scaler, torch.amp.GradScaler):
        raise ValueError(f"scaler={scaler!r} is no torch.amp.GradScaler")
    if scaler is None and (precision := state.get(MixedPrecision)) and precision.dtype == torch.float16:
        raise ValueError("scaler=None, but in float16 small gradients underflow; pass a torch.amp.GradScaler")
    topology, stage, split_logits = state.topology, state.get(Stage), state.get(SplitLogits)
    calls, labels = agreed_calls(model, state, batches, has_a_loss_fn=loss_fn is not None)
    if label_smoothing and any(call["labels"].is_floating_point() for call in calls):
        raise ValueError(f"label_smoothing={label_smoothing!r} needs labels that are classes, not floats")
    warn_of_narrow_weights(model)
    scale = 1.0 if scaler is None else scaler.scale(torch.ones((), device=topology.device))
    # Gradients are averaged over the data shards and the batches, so each counts against the mean count.
    mean_count = max(labels, 1) / (topology.size(*DATA_AXES) * len(calls))
    if loss_fn is None:
        calls = [call | {"num_items_in_batch": mean_count} for call in calls]
    else:
        calls, split_logits, own_loss = (
            [_with_loss_fn(call, loss_fn, mean_count) for call in calls],
            None,
            None,
        )
    with (
        torch.enable_grad(),
        exchanging_directly(),
        split_logits.kept(label_smoothing) if split_logits else nullcontext(),
        own_loss.weighted(label_smoothing) if own_loss else nullcontext(),
        state.require(CallGuard).already_checked(),
        # `fully_shard` takes each layer's gradients as soon as they are there.
        nullcontext() if isinstance(model, FSDPModule) else summing_small_gradients_at_the_end(model),
    ):
        try:
            loss = run_pipeline(stage, calls, schedule, scale) if stage else _accumulate(model, calls, scale)
        except Exception:
            recover(model)
            raise
    for group in topology.groups(*DATA_AXES):
        dist.all_reduce(loss, group=group)
    return loss / topology.size(*DATA_AXES)


def _with_loss_fn(call: dict[str, Any], loss_fn: LossFunction, count: float) -> dict[str, Any]:
    labels = call.pop("labels")
    return with_loss(call, lambda outputs: loss_fn(outputs, labels, num_items_in_batch=count))


def warn_of_narrow_weights(model: nn.Module) -> None:
    if narrow := [each.dtype for each in model.parameters() if each.requires_grad and each.itemsize < 4]:
        warnings.warn(
            f"the model trains weights in {narrow[0]}, which rounds most of an optimizer's updates away; "
            'pass mixed_precision="bfloat16" to parallelize or from_pretrained, which keeps them in float32',
            stacklevel=3,
        )


def _accumulate(model: nn.Module, calls: list[dict[str, Any]], scale: Tensor | float) -> Tensor:
    losses = []
    for call in calls:
        with averaging_over_replicas(model, now=call is calls[-1] or not isinstance(model, FSDPModule)):
            loss = finished(model, call).loss / len(calls)
            (loss * scale).backward()
        losses.append(loss.detach())
    return torch.stack(losses).sum()


@contextmanager
def averaging_over_replicas(model: nn.Module, *, now: bool) -> Iterator[None]:
    """Once a step is enough. Shards are still reduced each time, which keeps the gradients small."""
    units = [] if now else [each for each in model.modules() if isinstance(each, FSDPModule)]
    for unit in units:
        unit.set_requires_all_reduce(False, recurse=False)
    try:
        yield
    finally:
        for unit in units:
            unit.set_requires_all_reduce(True, recurse=False)
