"""Whether the ranks' copies of a value agree with one another, where no reference says what it must be."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from conformance.compare.bounds import Expected, distance
from conformance.compare.shard_map import Piece


def are_equal(first: Tensor, second: Tensor) -> bool:
    """But for rounding: a kernel's order of sums may depend on where its memory lies."""
    if first.shape != second.shape or not first.is_floating_point():
        return first.equal(second)
    return Expected(first.double(), first.dtype).allows(distance(second, first))


def assemble(
    by_rank: Sequence[Mapping[str, Tensor | None]], pieces: Sequence[Piece], like: Tensor
) -> tuple[Tensor, set[int]]:
    """From tensors laid out like the weights, the whole of one. Also the ranks whose copies are not equal."""
    whole, holders = torch.zeros(like.numel(), dtype=like.dtype), torch.zeros(like.numel(), dtype=torch.long)
    parts = []
    for piece in pieces:
        local, index = by_rank[piece.rank].get(piece.local_name), piece.reference_index.long()
        values = torch.zeros(len(index)) if local is None else piece.of_local(local)
        whole[index], holders[index] = values.to(like.dtype), piece.rank
        parts.append((piece.rank, index, values))
    expected, apart = Expected(whole.double(), like.dtype), set()
    for rank, index, values in parts:
        if not expected.allows(distance(values, whole[index])):
            apart |= {rank, *holders[index].unique().tolist()}
    return whole.view(like.shape), apart
