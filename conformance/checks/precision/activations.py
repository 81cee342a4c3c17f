"""Where the ranks of one data shard hold their pieces of each activation."""

from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor

from conformance.compare.placement import Placement
from conformance.judge.locating.pairing import Pairing
from conformance.worker.tracing import Point, Trace

ByRank = Mapping[int, Mapping[Point, Tensor]]
Placer = Callable[[Mapping[int, Tensor], Tensor], dict[int, Placement]]


class Layout:
    """Learnt from the traces of the reference and of the ranks. `sources` are the port's points."""

    def __init__(self, reference: Trace, by_rank: ByRank, pairing: Pairing, place: Placer) -> None:
        self.reference, self.pairing = reference, pairing
        self.places: dict[Point, dict[int, Placement]] = {}
        self.sources: dict[Point, Point] = {}
        for point, whole in reference.tensors.items():
            for source, pieces, indices in _candidates(point, by_rank, pairing):
                if found := place(pieces, whole):
                    self.sources[point], self.places[point] = source, found
                    for rank in found.keys() & indices.keys():
                        local = indices[rank].flatten()[found[rank].local]
                        found[rank] = Placement(by_rank[rank][source].shape, local, found[rank].whole)
                    break

    @property
    def is_sparse(self) -> bool:
        return 4 * len(self.places) < len(self.reference.tensors)

    def assemble(self, by_rank: ByRank) -> dict[Point, Tensor]:
        """From another run. A piece that has another shape there is left out."""
        wholes = {}
        for point, places in self.places.items():
            source = self.sources[point]
            if all(
                source in by_rank[rank] and by_rank[rank][source].shape == own.shape
                for rank, own in places.items()
            ):
                wholes[point] = torch.empty(self.reference.tensors[point].shape, dtype=torch.float64)
                for rank, own in places.items():
                    wholes[point].view(-1)[own.whole] = by_rank[rank][source].flatten()[own.local].double()
        return wholes


def _candidates(
    point: Point, by_rank: ByRank, pairing: Pairing
) -> Iterator[tuple[Point, dict[int, Tensor], dict[int, Tensor]]]:
    """A point of the port, the ranks' pieces there, and for a view their indices in what was traced."""
    yield point, {rank: own[point] for rank, own in by_rank.items() if point in own}, {}
    for views in pairing.views(point):
        source = next(iter(views.values())).point
        traced = {rank: by_rank[rank][source] for rank in views if source in by_rank.get(rank, ())}
        seen = {
            rank: views[rank].of(torch.arange(each.numel()).view(each.shape)) for rank, each in traced.items()
        }
        indices = {rank: index for rank, index in seen.items() if index is not None}
        yield source, {rank: traced[rank].flatten()[index] for rank, index in indices.items()}, indices
