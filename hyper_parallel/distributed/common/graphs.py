"""Walks autograd's graph."""

from collections.abc import Container, Iterable
from typing import Any

from torch import Tensor


def first_nodes(values: Iterable[Any]) -> set[Any]:
    """Where the backward pass of each tensor among `values` begins."""
    return {each.grad_fn for each in values if isinstance(each, Tensor)}


def nodes_between(starts: Iterable[Any], outside: Container[Any], ends: Container[Any] = ()) -> set[Any]:
    """Those that a backward pass from `starts` reaches. It stops before `outside`, and at `ends`."""
    pending, found = list(starts), set()
    while pending:
        if (node := pending.pop()) is not None and node not in found and node not in outside:
            found.add(node)
            if node not in ends:
                pending += [earlier for earlier, _ in node.next_functions]
    return found
