"""Runs one block of the small copy again, up to its output linear."""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from torch import Tensor, nn
from transformers import Cache

from hyper_parallel.autorecipe.small_copy import Unproved
from hyper_parallel.autorecipe.tracing import Call


class _Reached(Exception):
    pass


class Replay:
    """`arguments` has the traced call's by their names."""

    def __init__(self, block: nn.Module, call: Call, output: str) -> None:
        self.block, self.output = block, output
        self._positional = list(inspect.signature(block.forward).parameters)[: len(call.args)]
        given = dict(zip(self._positional, call.args, strict=False)) | call.kwargs
        # A cache would grow with each run.
        self.arguments = {name: None if isinstance(each, Cache) else each for name, each in given.items()}

    def run(self, changed: Mapping[str, Any] | None = None) -> Tensor:
        """The input of the output linear, with the `changed` arguments."""
        found: list[Tensor] = []

        def stop(linear: nn.Module, args: tuple[Tensor]) -> None:
            found.append(args[0])
            raise _Reached

        # Clones, since a block may change its input in place.
        given = {
            name: each.detach().clone() if isinstance(each, Tensor) else each
            for name, each in (self.arguments | dict(changed or {})).items()
        }
        args = [given.pop(name) for name in self._positional]
        with self.block.get_submodule(self.output).register_forward_pre_hook(stop), suppress(_Reached):
            self.block(*args, **given)
        if not found:
            raise Unproved(f"it doesn't always call {self.output}")
        return found[0]
