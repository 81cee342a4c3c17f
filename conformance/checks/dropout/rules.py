"""What holds for any masks. Each rule raises a Failure."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import combinations

import torch
from torch import Tensor

from conformance.checks.dropout.passes import Pass
from conformance.compare.copies import are_equal, assemble
from conformance.findings import Failure, name_ranks
from conformance.judge.shard_maps import Holdings
from conformance.judge.trial import Trial
from conformance.worker.masks import LEAST_ELEMENTS, Masking


def whole_gradients(trial: Trial, holdings: Holdings, passes: Sequence[Pass]) -> dict[str, Tensor]:
    """Replicas must stay equal: in their outputs, and in every copy of a gradient."""
    for shard in range(trial.case.mesh.data_shards):
        for first, second in combinations(
            (rank for rank in trial.ranks_of_shard(shard) if passes[rank].outputs), 2
        ):
            for name, tensor in passes[first].outputs.items():
                if not are_equal(tensor, passes[second].outputs[name]):
                    raise _replicas_differ(passes, f"the {name}", name, {first, second})
    gradients = {}
    for name, weight in holdings.reference.named_parameters():
        gradients[name], apart = assemble([each.gradients for each in passes], holdings.pieces[name], weight)
        if apart:
            raise _replicas_differ(passes, f"the gradients of {name}", name, apart)
    return gradients


def _replicas_differ(passes: Sequence[Pass], what: str, where: str, ranks: set[int]) -> Failure:
    lines = [f"replicas drift apart under dropout: {what} differ on {name_ranks(ranks)}"]
    for own, other in zip(passes[min(ranks)].masks.applied, passes[max(ranks)].masks.applied, strict=False):
        if are_equal(own.masked, other.masked) and not own.mask.equal(other.mask):
            where = own.module or where
            lines.append(f"in {where} they have the same values, and draw different masks")
            break
    return Failure("value", where, ranks, "\n".join(lines))


def require_own_masks(trial: Trial, passes: Sequence[Pass], whole_shapes: Collection[torch.Size]) -> None:
    """Different values must not get the same mask. `whole_shapes` are those of the reference's masks."""
    shard_of, alike = trial.case.mesh.data_shard, defaultdict(list)
    for rank, own in enumerate(passes):
        for masking in own.masks.applied:
            alike[tuple(masking.mask.flatten()[:LEAST_ELEMENTS].tolist())].append((rank, masking))
    for (rank, first), (other, second) in (pair for each in alike.values() for pair in combinations(each, 2)):
        if (rank, first.draw) == (other, second.draw) or not _share_a_mask(first, second):
            continue
        # Each rank may drop from its part of a sum, before the parts are added.
        is_whole = first.module == second.module and first.mask.shape in whole_shapes
        if is_whole and rank != other and shard_of(rank) == shard_of(other):
            continue
        if rank == other:
            lines = [f"{first.module} and {second.module} get the same dropout mask, on rank {rank}"]
        else:
            lines = [
                f"ranks {rank} and {other} drop the same elements of different values, in {first.module}"
            ]
            lines.append("ranks with other rows, tokens, heads or layers must draw other masks")
        raise Failure("value", first.module, {rank, other}, "\n".join(lines))


def _share_a_mask(first: Masking, second: Masking) -> bool:
    """Pieces of unequal size that draw from one random state get masks that begin alike."""
    length = min(first.mask.numel(), second.mask.numel())
    is_same = first.mask.flatten()[:length].equal(second.mask.flatten()[:length])
    return is_same and not are_equal(first.masked, second.masked)


def require_the_forward_masks(passes: Sequence[Pass]) -> None:
    """A ring may recompute a block on another rank than drew its mask."""
    drawn = [draw.values for each in passes for draw in each.masks.drawn]
    for rank, own in enumerate(passes):
        for draw in own.masks.redrawn:
            if not any(draw.values.equal(values) for values in drawn):
                lines = [
                    f"the backward pass of {draw.module} draws a new dropout mask, on rank {rank}",
                    "recomputation must start from the random state that the forward pass had",
                ]
                raise Failure("value", draw.module, [rank], "\n".join(lines))
