"""Words where a module or a weight of the reference lies in a port that has renamed or fused it."""

import re
from collections import defaultdict
from itertools import pairwise

from torch import Tensor

from conformance.findings import Failure, name_ranks
from conformance.judge.shard_maps import Holdings
from conformance.text import some_of


def plain_name(name: str) -> str:
    """As in a state dict, without the parts that torch's wrappers add."""
    return re.sub(r"\b_(checkpoint_wrapped_module|fsdp_wrapped_module|orig_mod)\.", "", name)


def in_both_trees(module: str, own: str | None) -> str:
    return f"{module} (in the port, {plain_name(own)})" if own else module


def with_port_name(failure: Failure, holdings: Holdings) -> Failure:
    """For a finding whose place is a weight."""
    place = place_in_port(holdings, failure.finding.where)
    return failure.with_line(f"in the port it is {place}") if place else failure


def place_in_port(holdings: Holdings, name: str) -> str:
    """'qkv.weight[32:48] on ranks 0 and 1'. Empty if the port's name for it is the reference's."""
    pieces = holdings.pieces[name]
    # Wrappers add parts to a name.
    if all(set(name.split(".")) <= set(piece.local_name.split(".")) for piece in pieces):
        return ""
    ranks = defaultdict(list)
    for piece in pieces:
        values = holdings.by_rank[piece.rank][piece.local_name].values
        assert values is not None
        ranks[plain_name(piece.local_name) + _box(piece.local_mask.view(values.shape))].append(piece.rank)
    return some_of([f"{place} on {name_ranks(own)}" for place, own in ranks.items()], limit=2)


def _box(mask: Tensor) -> str:
    """Such as '[:, 0:8, 16:24]', for the one dimension along which the mask is not full."""
    for dim in range(mask.ndim):
        if not (used := mask.movedim(dim, 0).reshape(mask.shape[dim], -1).any(1)).all():
            places = used.nonzero()[:, 0]
            ends = [0, *((places.diff() != 1).nonzero()[:, 0] + 1).tolist(), len(places)]
            runs = [f"{places[start]}:{places[stop - 1] + 1}" for start, stop in pairwise(ends)]
            return f"[{':, ' * dim}{' + '.join(runs[:3])}{' + ...' if runs[3:] else ''}]"
    return ""
