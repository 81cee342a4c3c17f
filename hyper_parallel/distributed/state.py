"""What the library remembers of a model that it has split."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import nn

if TYPE_CHECKING:
    from hyper_parallel.distributed.call_guard import CallGuard
    from hyper_parallel.distributed.encoder_parallel.whole_batches import BatchEncoder
    from hyper_parallel.distributed.pipeline_parallel.stage import Stage
    from hyper_parallel.distributed.split_logits import SplitLogits
    from hyper_parallel.distributed.topology import Topology

_ATTRIBUTE = "_hyper_parallel"


@dataclass(frozen=True)
class ParallelState:
    topology: Topology
    guard: CallGuard
    stage: Stage | None = None
    split_logits: SplitLogits | None = None
    encoder: BatchEncoder | None = None

    def attach(self, model: nn.Module) -> None:
        vars(model)[_ATTRIBUTE] = self


def state_of(model: nn.Module) -> ParallelState | None:
    """None for a plain model. Looks through wrappers."""
    return next((vars(part)[_ATTRIBUTE] for part in model.modules() if _ATTRIBUTE in vars(part)), None)
