"""Which of the reference's rows a port's weight has, as its module uses it: after FSDP's gather."""

from dataclasses import dataclass

import torch
from torch import Tensor

from conformance.compare.shard_map import UNKNOWN
from conformance.judge.shard_maps import Holdings
from conformance.plan.meshes import Mesh


@dataclass(frozen=True)
class Origins:
    """For each element of a local tensor: its weight's place in `names`, and its flat index there."""

    names: list[str]
    weight: Tensor
    index: Tensor

    def along(self, name: str, shape: torch.Size, dim: int) -> Tensor | None:
        """Along the local dimension that stands for the reference's `dim`, each place's index on that one.

        UNKNOWN at the places of other weights. None if no local dimension stands for it.
        """
        is_own = self.weight == self.names.index(name)
        place = torch.unravel_index(self.index.masked_fill(~is_own, 0), shape)[dim]
        for local_dim in range(place.ndim):
            lines, own = (
                each.movedim(local_dim, 0).reshape(place.shape[local_dim], -1) for each in (place, is_own)
            )
            found = lines.masked_fill(~own, UNKNOWN).amax(1)
            known = found[found != UNKNOWN]
            if ((lines == found[:, None]) | ~own).all() and 0 < len(known.unique()) == len(known):
                return found
        return None


def origins(holdings: Holdings, mesh: Mesh, rank: int, local_name: str) -> Origins | None:
    """None for pieces that don't join along their first dimension."""
    pieces = [each for own in holdings.pieces.values() for each in own if each.local_name == local_name]
    names = list(dict.fromkeys(each.reference_name for each in pieces))
    shards: list[Tensor] = []
    for other in ranks_of_stage(mesh, rank)[rank % mesh.size("tp") :: mesh.size("tp")]:
        local = holdings.by_rank[other].get(local_name)
        if local is None or local.values is None or not local.values.ndim:
            return None
        shard = torch.full((local.values.numel(), 2), UNKNOWN)
        for piece in (each for each in pieces if each.rank == other):
            shard[piece.local_mask, 0] = names.index(piece.reference_name)
            shard[piece.local_mask, 1] = piece.reference_index.long()
        shard = shard.view(*local.values.shape, 2)
        if shard.numel() and not any(map(shard.equal, shards)):
            shards.append(shard)
    if len({shard.shape[1:] for shard in shards}) != 1:
        return None
    return Origins(names, *torch.cat(shards).unbind(-1))


def ranks_of_stage(mesh: Mesh, rank: int) -> range:
    size = mesh.world_size // mesh.size("pp")
    return range(rank // size * size, (rank // size + 1) * size)
