"""Knows which module a rank is in, forward or backward, so that a hang or a crash can name it."""

from bisect import bisect_right
from typing import Any

import torch
from torch import nn

from conformance.ranks.current_module import Place
from conformance.worker.module_names import Names

_AFTER_THE_FORWARD_PASS = 2**31


def running_node() -> Any:
    """The autograd node being run, or None outside a backward pass. torch has no public way to ask."""
    return torch._C._current_autograd_node()


class ModuleWatch:
    def __init__(self, names: Names) -> None:
        self._names = names
        self._order = {name: place for place, name in enumerate(names.values())}
        self._owners = {
            weight: name for module, name in names.items() for weight in module.parameters(recurse=False)
        }
        self._entered: list[nn.Module] = []
        # Autograd numbers its nodes as they are made. From each of these numbers on, they come from
        # that module, at that step of its forward pass.
        self._first_nodes = [0]
        self._makers = [("", 0)]
        for module in names:
            module.register_forward_pre_hook(self._enter, prepend=True)
            module.register_forward_hook(self._leave)

    def current(self) -> Place:
        if (node := running_node()) is None:
            return Place(self._innermost(), self._order[self._innermost()])
        if hasattr(node, "variable"):  # a parameter's gradient arrives
            name = self._owners.get(node.variable, "")
            name, step = next((maker for maker in reversed(self._makers) if maker[0] == name), (name, 0))
        else:
            name, step = self._makers[bisect_right(self._first_nodes, node._sequence_nr()) - 1]
        return Place(name, _AFTER_THE_FORWARD_PASS - step, backward=True)

    def _innermost(self) -> str:
        return self._names[self._entered[-1]] if self._entered else ""

    @torch.compiler.disable
    def _enter(self, module: nn.Module, args: Any) -> None:
        if running_node() is None:  # not a checkpoint's second run, which may end halfway
            self._entered.append(module)
            self._mark()

    @torch.compiler.disable
    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        if running_node() is None and module in self._entered:
            del self._entered[self._entered.index(module) :]
            self._mark()

    def _mark(self) -> None:
        self._first_nodes.append(torch.autograd._get_sequence_nr())
        self._makers.append((self._innermost(), self._makers[-1][1] + 1 if self._entered else 0))
