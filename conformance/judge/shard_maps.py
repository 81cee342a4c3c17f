"""Which rank holds which reference elements."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from conformance.compare.shard_map import Piece, find_pieces
from conformance.families.reference import build_reference
from conformance.families.weights import weights_of
from conformance.findings import Failure, name_ranks
from conformance.judge.trial import Trial
from conformance.reference.expectations import remembered
from conformance.worker import local_state, on_rank
from conformance.worker.local_state import LocalTensor


@dataclass
class Holdings:
    """`pieces` is by the name of the reference weight, in the reference's order."""

    reference: torch.nn.Module
    by_rank: list[dict[str, LocalTensor]]
    pieces: dict[str, list[Piece]]

    def count_on(self, rank: int) -> int:
        """Of the reference's elements, each once."""
        own = (
            [each.reference_index for each in pieces if each.rank == rank] for pieces in self.pieces.values()
        )
        return sum(len(torch.cat(indices).unique()) for indices in own if indices)

    @cached_property
    def lacks_elements(self) -> bool:
        return not all(
            held(weight, self.pieces[name]).all() for name, weight in weights_of(self.reference).items()
        )

    @cached_property
    def unmapped_state(self) -> list[str]:
        """The port's parameters and persistent buffers that hold nothing of the reference's weights."""
        mapped = {piece.local_name for pieces in self.pieces.values() for piece in pieces}
        kept = {name: None for own in self.by_rank for name, local in own.items() if local.is_persistent}
        return [name for name in kept if name not in mapped]

    @cached_property
    def added(self) -> list[str]:
        """The trainable ones of those, such as adapters."""
        return [
            name
            for name in self.unmapped_state
            if any(own[name].is_trainable for own in self.by_rank if name in own)
        ]

    @cached_property
    def frozen_by_the_port(self) -> frozenset[str]:
        """A port that trains weights of its own may freeze the reference's, as LoRA does."""
        return frozenset(
            name
            for name, parameter in self.reference.named_parameters()
            if self.added and parameter.requires_grad and not self.training_ranks(name)
        )

    def training_ranks(self, name: str) -> set[int]:
        return {
            each.rank for each in self.pieces[name] if self.by_rank[each.rank][each.local_name].is_trainable
        }

    def hold_the_same(self, first: int, second: int) -> bool:
        """Whether two ranks have the same elements of every reference weight."""

        def indices(rank: int, pieces: list[Piece]) -> list[list[int]]:
            return [piece.reference_index.tolist() for piece in pieces if piece.rank == rank]

        return all(indices(first, pieces) == indices(second, pieces) for pieces in self.pieces.values())


def build_and_map(trial: Trial) -> Holdings:
    """Builds the port. Fails unless all of the reference is in it, since the rest would go unjudged."""
    holdings = shard_map(trial)
    trial.build_port()
    return holdings


def shard_map(trial: Trial) -> Holdings:
    """For a check that builds the port in its own way."""
    holdings = partial_shard_map(trial)
    for name, weight in weights_of(holdings.reference).items() if holdings.lacks_elements else ():
        _require_held(name, weight, holdings.pieces[name], trial)
    return holdings


def partial_shard_map(trial: Trial) -> Holdings:
    """Of as much of the reference as the port holds."""
    case = trial.case

    def compute() -> Holdings:
        numbers = trial.pool.run(local_state.element_numbers, case)
        trial.build_port()
        holdings = _holdings(trial, numbers)
        trial.pool.run(on_rank.offer, False)
        return holdings

    return remembered(case.subject, ("holdings", case.port, case.mesh), compute)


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
    return Holdings(
        reference, by_rank, {name: _without_spare_copies(own, by_rank) for name, own in pieces.items()}
    )


def _without_spare_copies(pieces: list[Piece], by_rank: list[dict[str, LocalTensor]]) -> list[Piece]:
    """PEFT's `modules_to_save` trains a copy of a weight, and keeps the original frozen beside it."""
    learning = [each for each in pieces if by_rank[each.rank][each.local_name].is_trainable]

    def is_spare(piece: Piece) -> bool:
        return not by_rank[piece.rank][piece.local_name].is_trainable and any(
            each.rank == piece.rank and each.reference_index.equal(piece.reference_index) for each in learning
        )

    return [piece for piece in pieces if not is_spare(piece)]


def held(weight: Tensor, pieces: Iterable[Piece]) -> Tensor:
    """Which of its elements are in one of the pieces."""
    marks = torch.zeros(weight.numel(), dtype=torch.bool)
    for piece in pieces:
        marks[piece.reference_index] = True
    return marks.view(weight.shape)


def _require_held(name: str, weight: Tensor, pieces: list[Piece], trial: Trial) -> None:
    if (missing := ~held(weight, pieces)).any():
        lines = [
            f"no rank holds {int(missing.sum())} of the {weight.numel()} elements of {name}, "
            f"the first at {missing.nonzero()[0].tolist()}",
            "the port dropped, changed or re-initialised them"
            "; a port that scales them says so in rescaled_weights",
        ]
        if not pieces and "weights" not in trial.hooks:
            lines.append("a port that keeps them outside its parameters overrides Port.weights")
        raise Failure("structure", name, range(trial.pool.world_size), "\n".join(lines))
