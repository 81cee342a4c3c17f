"""Which rank holds which reference elements."""

from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor

from conformance.compare.shard_map import Piece, find_pieces
from conformance.families.reference import build_reference
from conformance.families.weights import weights_of
from conformance.findings import Failure, name_ranks
from conformance.judge.trial import Trial
from conformance.reference.expectations import remembered
from conformance.worker import local_state
from conformance.worker.local_state import LocalTensor


@dataclass
class Holdings:
    """`pieces` is by the name of the reference weight, in the reference's order."""

    reference: torch.nn.Module
    by_rank: list[dict[str, LocalTensor]]
    pieces: dict[str, list[Piece]]

    def count_on(self, rank: int) -> int:
        """Of the reference's elements, each once."""
        own = ([each.reference_index for each in held if each.rank == rank] for held in self.pieces.values())
        return sum(len(torch.cat(indices).unique()) for indices in own if indices)

    def require_no_strangers(self, gradients: list[dict[str, Tensor | None]]) -> None:
        """A parameter that holds nothing of the reference, yet learns, makes this another model."""
        mapped = {piece.local_name for pieces in self.pieces.values() for piece in pieces}
        for rank, own in enumerate(gradients):
            for name, gradient in own.items():
                if name not in mapped and gradient is not None and gradient.any():
                    message = f"{name} gets a gradient on rank {rank}, but the reference has no such weight"
                    raise Failure("structure", name, [rank], message)


def build_and_map(trial: Trial) -> Holdings:
    """Builds the port. Fails unless all of the reference is in it, since the rest would go unjudged."""
    case = trial.case
    numbers = remembered(
        case.subject, (case.port, case.mesh), lambda: trial.pool.run(local_state.element_numbers, case)
    )
    trial.build_port()
    return remembered(case.subject, ("holdings", case.port, case.mesh), lambda: _holdings(trial, numbers))


def _holdings(trial: Trial, numbers: list[dict[str, Tensor]]) -> Holdings:
    by_rank = trial.pool.run(local_state.local_tensors)
    reference = build_reference(trial.case.subject)
    weights = weights_of(reference)
    pieces: dict[str, list[Piece]] = {name: [] for name in weights}
    on_meta = defaultdict(list)
    for rank, tensors in enumerate(by_rank):
        for name, local in tensors.items():
            own_numbers = numbers[rank].get(name)
            if local.values is None:
                on_meta[name].append(rank)
            elif own_numbers is not None and own_numbers.numel() == local.values.numel():
                for piece in find_pieces(rank, name, local.values, own_numbers, weights, local.rescaled):
                    pieces[piece.reference_name].append(piece)
    for name, ranks in on_meta.items():
        raise Failure("structure", name, ranks, f"{name} is left on the meta device, on {name_ranks(ranks)}")
    for name, weight in weights.items():
        _require_held(name, weight, pieces[name], range(len(by_rank)))
    return Holdings(reference, by_rank, pieces)


def _require_held(name: str, weight: Tensor, pieces: list[Piece], ranks: range) -> None:
    held = torch.zeros(weight.numel(), dtype=torch.bool)
    for piece in pieces:
        held[piece.reference_index] = True
    if not held.all():
        first = (~held).view(weight.shape).nonzero()[0].tolist()
        message = (
            f"no rank holds {int((~held).sum())} of the {weight.numel()} elements of {name}, "
            f"the first at {first}\nthe port dropped, changed or re-initialised them"
            "; a port that scales them says so in rescaled_weights"
        )
        raise Failure("structure", name, ranks, message)
