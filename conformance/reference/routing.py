"""Breaks a router's near-ties as the exact reference did.

Where two experts' scores are equal but for rounding, either choice is right, and the outputs differ by far
more than rounding. That would fail a right port, or widen the bounds until a wrong one passes.
"""

import contextlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, redispatch_function

_TOPK = {torch.topk, Tensor.topk}
_BACKWARD = {Tensor.backward, torch.autograd.backward, torch.autograd.grad}
# Scores count as the reference's within this many roundings of the row's largest.
_ROUNDINGS = 32
# Stands for -inf and each dtype's lowest number, so that only rows with the same mask are near each other.
_MASKED = -1e30
Choose = Callable[[Tensor, Tensor], Tensor]


@dataclass
class Routing:
    """Rows of scores and the choices made from them, by the number of scores and of choices in a row."""

    choices: dict[tuple[int, int], list[tuple[Tensor, Tensor]]] = field(default_factory=dict)

    @classmethod
    def joined(cls, routings: Iterable["Routing"]) -> "Routing":
        joined = cls()
        for routing in routings:
            for key, calls in routing.choices.items():
                joined.choices.setdefault(key, []).extend(calls)
        return joined

    def recording(self) -> contextlib.AbstractContextManager[object]:
        def note(scores: Tensor, chosen: Tensor) -> Tensor:
            self.choices.setdefault((scores.shape[1], chosen.shape[1]), []).append((scores, chosen.clone()))
            return chosen

        return _ChoosingWith(note)

    def following(self, dtype: torch.dtype) -> contextlib.AbstractContextManager[object]:
        """For a run that rounds to `dtype`. Scores that are not the reference's keep their own choice."""
        known = {
            key: [torch.cat(part) for part in zip(*calls, strict=True)] for key, calls in self.choices.items()
        }

        def follow(scores: Tensor, chosen: Tensor) -> Tensor:
            if (key := (scores.shape[1], chosen.shape[1])) not in known:
                return chosen
            if not _has_a_tie(scores, key[1], 2 * (reach := _reach(scores, dtype))):  # so spare the search
                return chosen
            exact_scores, exact_choices = (each.to(scores.device) for each in known[key])
            gap, nearest = torch.cdist(scores, exact_scores, p=torch.inf).min(1)
            return torch.where(gap[:, None] <= reach, exact_choices[nearest], chosen)

        # Only scores within reach of the reference's are changed, and those choose alike unless these tie.
        may_differ = any(
            _has_a_tie(scores, key[1], 2 * _reach(scores, dtype)) for key, (scores, _) in known.items()
        )
        return _ChoosingWith(follow) if may_differ else contextlib.nullcontext()


class _ChoosingWith(TorchFunctionMode):
    """Within the block, and on this thread only, `choose` may change what `topk` picks."""

    def __init__(self, choose: Choose) -> None:
        super().__init__()
        self._choose = choose

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _BACKWARD:  # activation checkpointing routes again in there
            with self:
                return redispatch_function(func, types, args, kwargs or {})
        result = func(*args, **kwargs or {})
        return self._changed(result, *args, **kwargs or {}) if func in _TOPK else result

    def _changed(
        self, result: Any, input: Tensor, k: int, dim: int = -1, largest: bool = True, *_: Any, **__: Any
    ) -> Any:
        if type(input) is not Tensor or not (
            largest and result.indices.numel() and dim in (-1, input.ndim - 1)
        ):
            return result
        scores = input.detach().reshape(-1, input.shape[-1]).double().nan_to_num(0, 0).clamp(min=_MASKED)
        chosen = self._choose(scores, result.indices.reshape(-1, k)).view_as(result.indices)
        return result if chosen.equal(result.indices) else type(result)((input.gather(-1, chosen), chosen))


def _reach(scores: Tensor, dtype: torch.dtype) -> Tensor:
    peak = scores.masked_fill(scores == _MASKED, 0).abs().amax(1, keepdim=True)
    return _ROUNDINGS * torch.finfo(dtype).eps * peak


def _has_a_tie(scores: Tensor, choices: int, distance: Tensor) -> bool:
    """Among the chosen scores and the best of the others."""
    return bool((scores.sort().values[:, -choices - 1 :].diff() <= distance).any())
