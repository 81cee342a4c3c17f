"""What each replica's loss counts for, so that their average is the loss of one process on all their rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from transformers.trainer_pt_utils import find_batch_size

from hyper_parallel.distributed.common.input_checks import IGNORED
from hyper_parallel.distributed.common.topology import DATA_AXES, Topology
from hyper_parallel.trainer.loader import Deal, replica_of


@dataclass(frozen=True)
class Share:
    """A replica with the part p of a batch gets p times the step's labels as `items`, and p of the weight.

    That is right both for a loss that divides its sum by `items`, and for one that takes its own mean.
    """

    weight: float
    items: Tensor
    deal: Deal | None

    def of(self, loss: Tensor) -> Tensor:
        """Without labels a mean is NaN."""
        return loss * self.weight if self.weight else loss.nan_to_num() * 0


def count_targets(batch: Any, *, shifted: bool) -> int:
    """As transformers' Trainer counts `num_items_in_batch`."""
    if isinstance(labels := batch.get("shift_labels"), Tensor):
        return int((labels != IGNORED).sum())
    if isinstance(labels := batch.get("labels"), Tensor):
        return int(((labels[..., 1:] if shifted else labels) != IGNORED).sum())
    return 0


def shares_of(
    topology: Topology, dealt: Sequence[tuple[Any, Deal | None]], *, shifted: bool, by_labels: bool
) -> list[Share]:
    """For the batches of one step. A replica's part goes by its labels, or else by its rows."""
    replica, own = replica_of(topology), []
    for batch, deal in dealt:
        rows = deal.rows[replica] if deal else find_batch_size(batch) or 1
        own.append((rows, count_targets(batch, shifted=shifted) if rows else 0))
    by_replica = topology.gather(own, *DATA_AXES)
    if len(set(lengths := [len(each) for each in by_replica])) > 1:
        raise ValueError(
            f"the replicas got {lengths} batches for a step; pass your DataLoader through accelerator.prepare"
        )
    total, shares = sum(count for batches in by_replica for _, count in batches), []
    for (_, deal), figures in zip(dealt, zip(*by_replica, strict=True), strict=True):
        all_rows, counts = zip(*figures, strict=True)
        sizes = counts if by_labels and any(counts) else all_rows
        part = sizes[replica] / sum(sizes)
        shares.append(
            Share(part * len(sizes), torch.tensor(part * total or 1.0, device=topology.device), deal)
        )
    return shares


def averaged(topology: Topology, loss: Tensor) -> Tensor:
    """Over the replicas."""
    total = loss.detach().to(topology.device, torch.promote_types(loss.dtype, torch.float32), copy=True)
    for group in topology.groups(*DATA_AXES):
        dist.all_reduce(total, group=group)
    return total / topology.size(*DATA_AXES)
