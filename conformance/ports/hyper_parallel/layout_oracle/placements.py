"""Between the oracle's spreads and DTensor's placements, by code that the library doesn't share."""

import functools
import itertools
import math

from torch.distributed.tensor import Partial, Placement, Replicate, Shard

# Private, but the only way to say that a later mesh axis cuts first.
from torch.distributed.tensor.placement_types import _StridedShard

from conformance.ports.hyper_parallel.layout_oracle.examples import REDUCTIONS, Place, Spread


@functools.cache
def placements_of(spread: Spread, mesh: tuple[int, ...]) -> tuple[Placement, ...]:
    placements: list[Placement] = []
    for axis, place in enumerate(spread.places):
        if not isinstance(place, int):
            placements.append(Partial(place) if place else Replicate())
            continue
        earlier = spread.order[: spread.order.index(axis)]
        factor = math.prod(mesh[other] for other in earlier if other > axis and spread.places[other] == place)
        placements.append(_StridedShard(place, split_factor=factor) if factor > 1 else Shard(place))
    return tuple(placements)


@functools.cache
def spread_of(placements: tuple[Placement, ...], mesh: tuple[int, ...]) -> Spread | None:
    """None for placements that only DTensor can read."""
    places: list[Place] = []
    for placement in placements:
        if isinstance(placement, Shard | _StridedShard):
            places.append(placement.dim)
        elif isinstance(placement, Partial) and _is_a_mere_reduction(placement):
            places.append(placement.reduce_op)
        elif type(placement) is Replicate:
            places.append(None)
        else:
            return None
    spreads = (Spread(tuple(places), order) for order in itertools.permutations(range(len(mesh))))
    return next(
        (each for each in spreads if _factors(placements_of(each, mesh)) == _factors(placements)), None
    )


def _is_a_mere_reduction(placement: Partial) -> bool:
    """Torch's subclasses are sums that need more, such as a mask. One of a max or min only minds NaNs."""
    return placement.reduce_op in (REDUCTIONS if type(placement) is Partial else ("max", "min"))


def _factors(placements: tuple[Placement, ...]) -> list[int]:
    return [getattr(placement, "split_factor", 1) for placement in placements]
