"""Layers that are built alike may run differently, by their number. One call at full depth shows where."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from hyper_parallel.autorecipe.structure import stacks_in


@torch.no_grad()
def depths_with_every_path(model: nn.Module, inputs: Mapping[str, Any]) -> dict[int, int]:
    """By a stack's length: the fewest first layers that run all that any of its layers runs."""
    stacks = [(len(stack), _Operations(stack)) for _, stack in stacks_in(model)]
    with ExitStack() as undo:
        for _, operations in stacks:
            operations.watch(undo)
        model(**inputs)
    depths: dict[int, int] = {}
    for length, operations in stacks:
        depths[length] = min(max(depths.get(length, 0), operations.depth()), length)
    return depths


class _Operations(TorchFunctionMode):
    """Inside a layer only their kinds count, since the routing decides how often an expert runs."""

    def __init__(self, stack: nn.ModuleList) -> None:
        super().__init__()
        self._stack = list(stack)
        self._current: Counter[Hashable] = Counter()
        self._inside: dict[int, Counter[Hashable]] = {}
        self._before: dict[int, Counter[Hashable]] = {}

    def watch(self, undo: ExitStack) -> None:
        for index, layer in enumerate(self._stack):
            undo.enter_context(layer.register_forward_pre_hook(partial(self._end, self._before, index)))
            undo.enter_context(layer.register_forward_hook(partial(self._end, self._inside, index)))
        undo.enter_context(self)

    def depth(self) -> int:
        first: dict[Hashable, int] = {}
        for index, inside in sorted(self._inside.items()):
            first.setdefault((frozenset(inside), frozenset(self._before[index].items())), index)
        return max(first.values(), default=0) + 1

    def _end(self, stretches: dict[int, Counter[Hashable]], index: int, *_: Any) -> None:
        stretches[index], self._current = self._current, Counter()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        self._current[getattr(func, "__name__", None)] += 1
        return func(*args, **kwargs or {})
