"""Finds the attributes and arguments of a block that must shrink with a rank's heads, by trying them."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import combinations, islice, product
from typing import Any

import torch
from torch import Tensor, nn

from hyper_parallel.autorecipe.replay import Replay
from hyper_parallel.autorecipe.small_copy import ROWS, Unproved
from hyper_parallel.distributed.tensor_parallel.heads import HeadShare
from hyper_parallel.distributed.tensor_parallel.linears import is_conv1d, is_linear
from hyper_parallel.distributed.tensor_parallel.slice_boundaries import own_heads, taken
from hyper_parallel.distributed.tensor_parallel.slices import SlicedParts, Slices
from hyper_parallel.distributed.weights.parameters import shadowed

_MOST_TRIALS = 300
# transformers' attention functions read it, but only on some paths.
_GROUPS = "num_key_value_groups"


@torch.no_grad()
def with_settings(replay: Replay, parts: SlicedParts, ranks: int) -> SlicedParts:
    """The fewest changes with which the ranks' slices compute their part of what the whole block does."""
    trial = _Trial(replay, parts, ranks)
    for candidate in islice(_candidates(trial, parts), _MOST_TRIALS):
        if trial.passes(candidate):
            return candidate
    raise Unproved("its code doesn't run on a part of its heads or units")


class _Trial:
    def __init__(self, replay: Replay, parts: SlicedParts, ranks: int) -> None:
        self.replay, self._ranks = replay, ranks
        self.slices = Slices(replay.block, parts, ranks)
        self.sizes_read: dict[str, int] = {}
        self._normed: dict[nn.Module, Tensor] = {}
        with ExitStack() as stack:
            for name, module in replay.block.named_modules():
                if name in parts.across:
                    stack.enter_context(module.register_forward_hook(self._keep))
                elif not is_linear(module):
                    stack.callback(setattr, module, "__class__", type(module))
                    module.__class__ = self._noting_reads(type(module), f"{name}." if name else "")
            self._whole = replay.run()

    def _keep(self, norm: nn.Module, args: Any, output: Tensor) -> None:
        self._normed[norm] = output.clone()

    def _noting_reads(self, kind: Any, prefix: str) -> type:
        def read(module: nn.Module, name: str) -> Any:
            if type(value := kind.__getattribute__(module, name)) is int and value > 1 and "idx" not in name:
                self.sizes_read[prefix + name] = value
            return value

        return type(kind.__name__, (kind,), {"__getattribute__": read})

    def passes(self, parts: SlicedParts) -> bool:
        slices = Slices(self.replay.block, parts, self._ranks)
        shapes = {(len(share.queries), len(share.keys)): share for share in slices.shares}
        try:
            return all(self._agrees(slices, parts, share) for share in shapes.values())
        except Exception:  # with wrong sizes the block fails in any way
            return False

    def _agrees(self, slices: Slices, parts: SlicedParts, share: HeadShare) -> bool:
        with ExitStack() as stack:
            for (owner, name), value in slices.settings(share).items():
                stack.enter_context(shadowed(owner, {name: value}))
            for part in parts.rows:
                rows = slices.rows(part, share)
                if part in parts.across:
                    norm = self.replay.block.get_submodule(part)
                    stack.enter_context(
                        shadowed(norm, {"forward": partial(_given, taken(self._normed[norm], rows))})
                    )
                    continue
                for owner, name, dim, _ in slices.cuts(part):
                    width = {"nf": sum(map(len, rows))} if is_conv1d(owner) and name == "weight" else {}
                    stack.enter_context(
                        shadowed(owner, {name: taken(getattr(owner, name), rows, dim), **width})
                    )
            own = self.replay.run(
                {
                    name: own_heads(self.replay.arguments[name], dim, slices.queries, share.queries)
                    for name, dim in parts.head_inputs.items()
                }
            )
        expected = taken(self._whole, slices.columns(share))
        return own.shape == expected.shape and bool((own - expected).norm() <= 1e-4 * expected.norm())


def _given(value: Tensor, *_: Any, **__: Any) -> Tensor:
    return value


def _candidates(trial: _Trial, parts: SlicedParts) -> Iterator[SlicedParts]:
    slices = trial.slices
    options = {
        name: kinds
        for name, value in trial.sizes_read.items()
        if not name.endswith(_GROUPS) and (kinds := _kinds(value, slices, parts))
    }
    by_head = {
        name: dim
        for name, value in trial.replay.arguments.items()
        if parts.heads and isinstance(value, Tensor) and value.is_floating_point() and value.ndim > 2
        for dim in (0, 1)
        if value.shape[dim] in (slices.queries, ROWS * slices.queries)
    }
    groups = getattr(trial.replay.block, _GROUPS, 1) if parts.heads else 1
    presets: list[dict[str, str]] = [{}]
    if groups > 1 and slices.keys < slices.queries:
        presets = [{_GROUPS: "group"}]
    elif groups == slices.queries and (
        parts.shared or any(kind == "all" for runs in parts.rows.values() for kind, _ in runs)
    ):
        presets.insert(0, {_GROUPS: "query"})  # one key head, which every rank has
    for count in range(len(options) + 1):
        for names in combinations(options, count):
            for chosen, preset, inputs in product(
                product(*map(options.__getitem__, names)), presets, [{}, by_head][: 1 + bool(by_head)]
            ):
                yield replace(parts, sizes=preset | dict(zip(names, chosen, strict=True)), head_inputs=inputs)


def _kinds(value: int, slices: Slices, parts: SlicedParts) -> list[str]:
    """What an attribute of this value may follow."""
    kinds = ["query"] if value % slices.queries == 0 else []
    if slices.keys < slices.queries and value % slices.keys == 0:
        kinds.append("key")
    mixed = [name for name, runs in parts.rows.items() if len({kind for kind, _ in runs}) > 1]
    return [name for name in mixed if slices.length(name) == value][:1] or kinds
