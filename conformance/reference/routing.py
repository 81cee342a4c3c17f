"""Breaks a router's near-ties as the exact reference did.

Where two experts' scores are equal but for rounding, either choice is right, and the outputs differ by far
more than rounding. That would fail a right port, or widen the bounds until a wrong one passes.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

_topk = torch.topk
# Scores count as the reference's within this many roundings of the row's largest.
_ROUNDINGS = 32
# Stands for -inf and each dtype's lowest number, so that only rows with the same mask are near each other.
_MASKED = -1e30
Choose = Callable[[Tensor, Tensor], Tensor]


@dataclass
class Routing:
    """Rows of scores and the choices made from them, by the number of scores and of choices in a row."""

    choices: dict[tuple[int, int], list[tuple[Tensor, Tensor]]] = field(default_factory=dict)

    def recording(self) -> contextlib.AbstractContextManager[None]:
        def note(scores: Tensor, chosen: Tensor) -> Tensor:
            self.choices.setdefault((scores.shape[1], chosen.shape[1]), []).append((scores, chosen.clone()))
            return chosen

        return _choosing_with(note)

    def following(self, dtype: torch.dtype) -> contextlib.AbstractContextManager[None]:
        """For a run that rounds to `dtype`. Scores that are not the reference's keep their own choice."""
        known = {
            key: [torch.cat(part) for part in zip(*calls, strict=True)] for key, calls in self.choices.items()
        }

        def follow(scores: Tensor, chosen: Tensor) -> Tensor:
            if (key := (scores.shape[1], chosen.shape[1])) not in known:
                return chosen
            peak = scores.masked_fill(scores == _MASKED, 0).abs().amax(1, keepdim=True)
            reach = _ROUNDINGS * torch.finfo(dtype).eps * peak
            if (scores.sort().values.diff() > 2 * reach).all():  # no tie, so spare the search
                return chosen
            exact_scores, exact_choices = (each.to(scores.device) for each in known[key])
            gap, nearest = torch.cdist(scores, exact_scores, p=torch.inf).min(1)
            return torch.where(gap[:, None] <= reach, exact_choices[nearest], chosen)

        return _choosing_with(follow) if known else contextlib.nullcontext()


@contextlib.contextmanager
def _choosing_with(choose: Choose) -> Iterator[None]:
    def topk(input: Tensor, k: int, dim: int = -1, largest: bool = True, *args: Any, **kwargs: Any) -> Any:
        result = _topk(input, k, dim, largest, *args, **kwargs)
        if type(input) is not Tensor or not (
            largest and result.indices.numel() and dim in (-1, input.ndim - 1)
        ):
            return result
        scores = input.detach().reshape(-1, input.shape[-1]).double().nan_to_num(0, 0).clamp(min=_MASKED)
        chosen = choose(scores, result.indices.reshape(-1, k)).view_as(result.indices)
        return result if chosen.equal(result.indices) else type(result)((input.gather(-1, chosen), chosen))

    with patch.object(torch, "topk", topk), patch.object(Tensor, "topk", topk):
        yield
