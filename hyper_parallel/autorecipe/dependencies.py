"""Finds a block's heads, and whose each row of its weights is, from where the gradients are not zero."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hyper_parallel.autorecipe.replay import Replay
from hyper_parallel.autorecipe.small_copy import Unproved
from hyper_parallel.distributed.tensor_parallel.heads import HeadShare
from hyper_parallel.distributed.tensor_parallel.linears import is_linear, output_dim
from hyper_parallel.distributed.tensor_parallel.slices import SlicedParts, own_rows

# By part: for each of its dimensions, the places along it that matter.
Reach = dict[str, list[Tensor]]


def find_parts(replay: Replay, inputs: Sequence[str]) -> SlicedParts:
    """All but `sizes` and `head_inputs`. The lengths in `rows` are the block's own."""
    probe = _Probe(replay, inputs)
    width = probe.width
    common = probe.overlap(width - 1)
    parts = SlicedParts(tuple(inputs), replay.output)
    if (within_a_head := probe.overlap(1)) == common:
        return _with_rows(parts, probe, width, width)
    steps = [step for step in range(2, width) if width % step == 0]
    head = next((step for step in steps if probe.overlap(step) < within_a_head), width)
    group = next((step for step in steps if step % head == 0 and probe.overlap(step) == common), width)
    queries, keys = width // head, width // group
    try:
        return _with_rows(replace(parts, heads=(queries, keys)), probe, queries, keys)
    except Unproved:  # fused rows may be stored group by group, and then a group is the unit
        return _with_rows(replace(parts, heads=(keys, keys)), probe, keys, keys)


class _Probe:
    """Takes the gradients of some of the output linear's input features."""

    def __init__(self, replay: Replay, inputs: Sequence[str]) -> None:
        self._block = block = replay.block
        self.norms: set[str] = set()
        with ExitStack() as stack:
            for name in inputs:  # cuts the graph, and leaves no unit dead for all tokens
                hook = block.get_submodule(name).register_forward_pre_hook(
                    lambda _, args: torch.randn_like(args[0])
                )
                stack.enter_context(hook)
            for name, part in block.named_modules():
                if name and {each.ndim for each in part.parameters()} == {1} and not any(part.children()):
                    stack.enter_context(
                        part.register_forward_hook(partial(self._pass, name), with_kwargs=True)
                    )
            self._features = replay.run()
        self.width = self._features.shape[-1]
        self._weights = dict(block.named_parameters())
        self._first = self.reach(range(1))

    def _pass(self, name: str, norm: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> Any:
        """A norm ties all its features together. Here each gets the gradient of its own inputs only."""
        given = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
        weights = list(norm.parameters())
        if not isinstance(output, Tensor) or not given or any(each.shape != output.shape for each in given):
            return None
        if any(each.shape != output.shape[-1:] for each in weights):
            return None
        self.norms.add(name)
        carrier = sum(each - each.detach() for each in (*given, *weights))
        return output.detach() + carrier * torch.rand_like(output)

    def reach(self, columns: range) -> Reach:
        upstream = torch.zeros_like(self._features)
        upstream[..., columns.start : columns.stop].normal_()
        gradients = torch.autograd.grad(
            self._features, list(self._weights.values()), upstream, retain_graph=True, allow_unused=True
        )
        found: Reach = {}
        for name, gradient in zip(self._weights, gradients, strict=True):
            if gradient is None:
                continue
            path, _, leaf = name.rpartition(".")
            owner, hit = self._block.get_submodule(path), torch.atleast_1d(gradient != 0)
            masks = [hit.movedim(dim, 0).reshape(hit.shape[dim], -1).any(1) for dim in range(hit.ndim)]
            if is_linear(owner) or isinstance(owner, nn.Conv1d) or path in self.norms:
                rows = masks[output_dim(owner, leaf)]
                found[path] = [rows | found[path][0] if path in found else rows]
            else:
                found[name] = masks
        return found

    def overlap(self, column: int) -> int:
        """How many rows matter both to the first feature and to this one."""
        other = self.reach(range(column, column + 1))
        return sum(
            int((ours & theirs).sum())
            for name, masks in self._first.items()
            for ours, theirs in zip(masks, other[name], strict=True)
        )


def _with_rows(parts: SlicedParts, probe: _Probe, queries: int, keys: int) -> SlicedParts:
    if queries < 2:
        raise Unproved("it has no heads or units that are independent")
    size, counts = probe.width // queries, {"query": queries, "key": keys, "all": 1}
    units = (0, 1, queries - 1)
    reaches = [probe.reach(range(unit * size, (unit + 1) * size)) for unit in units]
    rows, dims, shared = {}, {}, []
    for name, masks in reaches[0].items():
        if (dim := next((dim for dim, mask in enumerate(masks) if not mask.all()), None)) is None:
            shared.append(name)
            continue
        marks = [reach[name][dim].tolist() for reach in reaches]
        runs = _runs(marks, counts)
        for unit, mark in zip(units, marks, strict=True):
            share = HeadShare(range(unit, unit + 1), (unit * keys // queries,))
            foreseen = [row for own in own_rows(runs, counts, share) for row in own]
            if sum(length for _, length in runs) != len(mark) or foreseen != [
                row for row, on in enumerate(mark) if on
            ]:
                raise Unproved(f"the rows of its {name} belong to no one head or unit")
        rows[name] = tuple(runs)
        if dim:
            dims[name] = dim
    across = tuple(name for name in rows if name in probe.norms)
    return replace(parts, rows=rows, dims=dims, shared=tuple(shared), across=across)


def _runs(marks: list[list[bool]], counts: dict[str, int]) -> list[tuple[str, int]]:
    """`marks` has the rows of the first, the second and the last unit. A run begins with the first one's."""
    first, second, last = marks
    kinds = [
        None if not own else "all" if by_last else "key" if by_second else "query"
        for own, by_second, by_last in zip(first, second, last, strict=True)
    ]
    runs: list[tuple[str, int]] = []
    start = 0
    while start < len(kinds) and (kind := kinds[start]):
        stretch = next((row for row in range(start, len(kinds)) if kinds[row] != kind), len(kinds)) - start
        runs.append((kind, stretch * counts[kind]))
        start += runs[-1][1]
    return runs
