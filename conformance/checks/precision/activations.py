"""Where the ranks of one data shard hold their pieces of each activation."""

from collections.abc import Mapping

import torch
from torch import Tensor

from conformance.compare.placement import placements
from conformance.worker.tracing import Point, Trace

ByRank = Mapping[int, Mapping[Point, Tensor]]


class Layout:
    """Learnt from the traces of the reference and of the ranks, in high precision."""

    def __init__(self, reference: Trace, by_rank: ByRank) -> None:
        self.reference = reference
        self.places = {
            point: found
            for point, whole in reference.tensors.items()
            if (
                found := placements(
                    {rank: own[point] for rank, own in by_rank.items() if point in own}, whole
                )
            )
        }

    @property
    def is_sparse(self) -> bool:
        return 4 * len(self.places) < len(self.reference.tensors)

    def assemble(self, by_rank: ByRank) -> dict[Point, Tensor]:
        """From another run. A piece that has another shape there is left out."""
        wholes = {}
        for point, places in self.places.items():
            if all(
                point in by_rank[rank] and by_rank[rank][point].shape == own.shape
                for rank, own in places.items()
            ):
                wholes[point] = torch.empty(self.reference.tensors[point].shape, dtype=torch.float64)
                for rank, own in places.items():
                    wholes[point].view(-1)[own.whole] = by_rank[rank][point].flatten()[own.local].double()
        return wholes
