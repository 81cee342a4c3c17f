"""With the masks held fixed, the gradient must predict how the loss changes as the weights move."""

from collections.abc import Sequence

import torch
from torch import Tensor

from conformance.checks.dropout.passes import Moved, Pass
from conformance.compare.bounds import Expected, working_dtype
from conformance.findings import Failure
from conformance.judge.shard_maps import Holdings
from conformance.judge.trial import Trial

# The change of the loss, in bounds: so a gradient that is 1% off shows, and the curvature is negligible.
_CHANGE = 256


class Slope:
    """`direction` scales the move. A negative one goes down the gradient."""

    def __init__(
        self,
        trial: Trial,
        holdings: Holdings,
        passes: Sequence[Pass],
        gradients: dict[str, Tensor],
        direction: float,
    ) -> None:
        self._trial, self._before, self._gradients = trial, passes, gradients
        dtype = working_dtype(getattr(torch, trial.case.subject.dtype))
        # The loss is a mean over the outputs, so rounding moves it no further than it moves them.
        outputs = [tensor.double() for each in passes for tensor in each.outputs.values()]
        self._bound = max((Expected(tensor, dtype).bound for tensor in outputs), default=0.0)
        squares = sum(float(gradient.double().square().sum()) for gradient in gradients.values())
        rate = direction * _CHANGE * self._bound / squares if squares else 0.0
        weights = {name: each.detach() for name, each in holdings.reference.named_parameters()}
        self.moved = Moved(
            {name: weight + rate * gradients[name] for name, weight in weights.items()},
            [each.routing for each in passes],
        )
        self._moves = {name: self.moved.weights[name].double() - weight for name, weight in weights.items()}

    def failure(self, passes: Sequence[Pass], gradients: dict[str, Tensor]) -> Failure | None:
        """`passes` and `gradients` are from the moved weights."""
        trial, losses = self._trial, (self._mean_loss(self._before), self._mean_loss(passes))
        if losses[0] is None or losses[1] is None or not _have_the_same_masks(self._before, passes):
            trial.notes.append(
                "the port shows no loss, or other masks at each build, so only its replicas' gradients "
                "were compared under dropout"
            )
            return None
        change = losses[1] - losses[0]
        predicted = sum(
            float(((self._gradients[name] + gradients[name]) / 2 * move).sum())
            for name, move in self._moves.items()
        )
        if abs(change - predicted) <= self._bound:
            return None
        lines = [
            "under dropout, the gradients are not those of the loss",
            f"they predict a change of {predicted:.3g}, give or take {self._bound:.1g}; it is {change:.3g}",
            "a backward pass may leave out a mask of the forward pass, or use another",
        ]
        return Failure("value", "gradients", range(len(passes)), "\n".join(lines))

    def _mean_loss(self, passes: Sequence[Pass]) -> float | None:
        mesh = self._trial.case.mesh
        by_shard = {
            mesh.data_shard(rank): each.loss for rank, each in enumerate(passes) if each.loss is not None
        }
        return sum(by_shard.values()) / len(by_shard) if len(by_shard) == mesh.data_shards else None


def _have_the_same_masks(first: Sequence[Pass], second: Sequence[Pass]) -> bool:
    old, new = ([draw.values for each in passes for draw in each.masks.drawn] for passes in (first, second))
    return len(old) == len(new) > 0 and all(map(torch.equal, old, new))
