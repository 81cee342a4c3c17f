"""What holds for any masks."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import combinations, takewhile

import torch
from torch import Tensor

from conformance.checks.dropout.passes import Pass
from conformance.compare.copies import are_equal, assemble
from conformance.findings import Failure, name_ranks
from conformance.judge.shard_maps import Holdings
from conformance.judge.trial import Trial
from conformance.worker.masks import LEAST_ELEMENTS, Masking, Masks


class BrokenRule(Failure):
    """Unlike a crash or a hang, it may be down to the seeding."""


def judge_pass(
    trial: Trial, holdings: Holdings, passes: Sequence[Pass], of_reference: Masks
) -> dict[str, Tensor]:
    """Returns the whole gradients."""
    _require_the_forward_masks(passes)
    gradients = _whole_gradients(trial, holdings, passes)
    _require_own_masks(trial, passes, {each.mask.shape for each in of_reference.applied})
    return gradients


def _whole_gradients(trial: Trial, holdings: Holdings, passes: Sequence[Pass]) -> dict[str, Tensor]:
    """Replicas must stay equal: in their outputs, and in every copy of a gradient."""
    for shard in range(trial.case.mesh.data_shards):
        for first, second in combinations(
            (rank for rank in trial.ranks_of_shard(shard) if passes[rank].loss.outputs), 2
        ):
            for name, tensor in passes[first].loss.outputs.items():
                if not are_equal(tensor, passes[second].loss.outputs[name]):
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
    return BrokenRule("value", where, ranks, "\n".join(lines))


def _require_own_masks(trial: Trial, passes: Sequence[Pass], whole_shapes: Collection[torch.Size]) -> None:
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
        raise BrokenRule("value", first.module, {rank, other}, "\n".join(lines))


def _share_a_mask(first: Masking, second: Masking) -> bool:
    """Pieces of unequal size that draw from one random state get masks that begin alike."""
    length = min(first.mask.numel(), second.mask.numel())
    is_same = first.mask.flatten()[:length].equal(second.mask.flatten()[:length])
    return is_same and not are_equal(first.masked, second.masked)


def _require_the_forward_masks(passes: Sequence[Pass]) -> None:
    """A ring may recompute a block on another rank than drew its mask."""
    drawn = [draw for each in passes for draw in each.masks.drawn]
    for rank, own in enumerate(passes):
        for again in own.masks.redrawn:
            if any(again.values.equal(draw.values) for draw in drawn):
                continue
            # All that is known is the module whose backward pass set the recomputation off.
            alike = [draw.module for draw in drawn if draw.values.shape == again.values.shape]
            module = max(alike, key=lambda name: _shared_depth(name, again.module), default=again.module)
            lines = [
                f"the backward pass draws a new dropout mask for {module}, on rank {rank}",
                "recomputation must start from the random state that the forward pass had",
            ]
            raise BrokenRule("value", module, [rank], "\n".join(lines))


def _shared_depth(first: str, second: str) -> int:
    return sum(1 for _ in takewhile(bool, map(str.__eq__, first.split("."), second.split("."))))


def require_masks_everywhere(
    trial: Trial, holdings: Holdings, passes: Sequence[Pass], of_reference: Masks
) -> None:
    """A port may draw a module's mask in a part of it, or in a module around it."""
    modules = dict(holdings.reference.named_modules())
    for shard in range(trial.case.mesh.data_shards):
        ranks = trial.ranks_of_shard(shard)
        # A module of the port's own may stand for any of the reference's.
        places = {
            f"{place}.".lstrip(".") if place in modules else ""
            for rank in ranks
            for place in passes[rank].masks.places
        }
        for module in dict.fromkeys(each.module for each in of_reference.applied):
            own = f"{module}.".lstrip(".")
            if any(own.startswith(place) or place.startswith(own) for place in places):
                continue
            if any(passes[rank].masks.hiding_places for rank in ranks):
                trial.notes.append("a fused kernel hides its dropout masks, so those were not judged")
                continue
            message = (
                f"the reference applies dropout in {module or 'the model'}, but the port draws no mask there"
            )
            raise BrokenRule("value", module or "dropout", ranks, message)


def require_new_masks(passes: Sequence[Pass], of_next_call: Sequence[Masks]) -> None:
    for rank, (own, later) in enumerate(zip(passes, of_next_call, strict=True)):
        for old, new in zip(own.masks.applied, later.applied, strict=False):
            if old.mask.equal(new.mask):
                message = f"{old.module} gets the same dropout mask in every call, on rank {rank}"
                raise BrokenRule("value", old.module, [rank], f"{message}\nits random state never moves on")


def have_the_same_masks(first: Sequence[Pass], second: Sequence[Pass]) -> bool:
    old, new = ([draw.values for each in passes for draw in each.masks.drawn] for passes in (first, second))
    return len(old) == len(new) > 0 and all(map(torch.equal, old, new))
