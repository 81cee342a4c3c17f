"""Runs a step's batches through `torch.distributed.pipelining`, each as one microbatch."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

from hyper_parallel.core.cuts import padded
from hyper_parallel.distributed.pipeline_parallel.relay import RECEIVED
from hyper_parallel.distributed.pipeline_parallel.stage import Stage

SCHEDULES = {"1f1b": Schedule1F1B, "gpipe": ScheduleGPipe}


def run_pipeline(
    stage: Stage, batches: Sequence[Mapping[str, Any]], schedule: str, scale: Tensor | float
) -> Tensor:
    """Accumulates the gradients of the batches' mean loss times `scale`. Returns that loss on every stage."""
    device, group = stage.topology.device, stage.topology.group("pp")
    microbatch = _Microbatch(stage, batches)
    received, sent = (
        torch.empty(size, dtype=stage.dtype, device="meta", requires_grad=True) for size in microbatch.sizes
    )
    # With the shapes given, torch makes no trial run, which would cost a pass and clear the gradients.
    piped = PipelineStage(microbatch, stage.index, stage.count, device, received, sent, group=group)
    # With fewer batches than stages, 1F1B has nothing to interleave.
    kind = SCHEDULES[schedule] if len(batches) >= stage.count else ScheduleGPipe
    numbers, losses = torch.arange(len(batches)), []

    def scaled_share(loss: Tensor, _: Tensor) -> Tensor:
        losses.append(loss.detach() / len(batches))
        return loss / len(batches) * scale

    runner = kind(piped, len(batches), loss_fn=scaled_share, scale_grads=False)
    stage.ties.before_forward()
    stage.ties.before_backward()
    runner.step(*[numbers] * stage.is_first, number=numbers, target=numbers, return_outputs=False)
    stage.ties.after_backward()
    total = torch.stack(losses).sum().float() if stage.is_last else torch.zeros((), device=device)
    dist.broadcast(total, group=group, group_src=stage.count - 1)
    return total


class _Microbatch(nn.Module):
    """A schedule needs one shape for all microbatches, so they travel flat, padded to the largest.

    The model is no child of this, or torch would clear its gradients whenever a schedule starts.
    """

    def __init__(self, stage: Stage, batches: Sequence[Mapping[str, Any]]) -> None:
        super().__init__()
        self._stage, self._batches = stage, batches
        self._shapes = [stage.shapes(batch) for batch in batches]
        self.sizes = [max(shape.numel() for shape in side) for side in zip(*self._shapes, strict=True)]

    def forward(self, flat: Tensor, number: Tensor) -> Tensor:
        stage, (shape, _) = self._stage, self._shapes[int(number)]
        received = None if stage.is_first else flat[: shape.numel()].view(shape)
        result = stage.model(**self._batches[int(number)], **{RECEIVED: received})
        return result if stage.is_last else padded(result.flatten(), self.sizes[1], 0)
