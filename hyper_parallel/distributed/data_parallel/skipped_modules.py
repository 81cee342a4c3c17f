"""Weights that a call uses on some ranks only: a tower without images, an expert without tokens.

`fully_shard` reduces the gradients that a rank has, so the ranks would disagree. Here they learn what any of
them has used, and give it a gradient of zeros where they have not. What none has used keeps `grad` None.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.utils._pytree import tree_leaves, tree_map_only

from hyper_parallel.distributed.common.graphs import first_nodes, nodes_between
from hyper_parallel.distributed.common.wrapping import Forward, wrap_forward

_ATTRIBUTE = "_hyper_parallel_skipped"


class SkippedModules:
    """`owners` hold the weights of one unit of `fully_shard` that a call may skip."""

    def __init__(self, owners: Collection[nn.Module], mesh: DeviceMesh) -> None:
        self._places = [
            (owner, name) for owner in owners for name, _ in owner.named_parameters(recurse=False)
        ]
        self._mesh = mesh
        # Reentrant activation checkpointing runs them without gradients, and keeps them out of the graph.
        self._hidden: set[nn.Module] = set()
        for owner in owners:
            owner.register_forward_pre_hook(self._note_call)

    def attach(self, unit: Any) -> None:
        vars(unit)[_ATTRIBUTE] = self
        wrap_forward(unit, partial(self._run, unit))

    def join_backward_at(self, embedding: nn.Module) -> None:
        """Under a frozen decoder, a rank without images would not take the backward pass through it."""
        embedding.register_forward_hook(self._track)

    def _track(self, embedding: nn.Module, args: Any, vectors: Any) -> Any:
        is_frozen = isinstance(vectors, Tensor) and not vectors.requires_grad and torch.is_grad_enabled()
        if is_frozen and any(getattr(owner, name).requires_grad for owner, name in self._places):
            return vectors + vectors.new_zeros((), requires_grad=True)
        return None

    def _note_call(self, owner: nn.Module, args: Any) -> None:
        if not torch.is_grad_enabled():
            self._hidden.add(owner)

    def _run(self, unit: Any, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        # A postponed all-reduce adds up the batches' flat buffers, which here hold different weights.
        unit.set_requires_all_reduce(True, recurse=False)
        self._hidden.clear()
        output = forward(*args, **kwargs)
        weights = [dict(owner.named_parameters(recurse=False))[name] for owner, name in self._places]
        if not torch.is_grad_enabled() or not any(weight.requires_grad for weight in weights):
            return output
        hidden = [owner in self._hidden for owner, _ in self._places]
        call = _Call(self._mesh, weights, hidden, first_nodes(tree_leaves((args, kwargs))))
        return tree_map_only(Tensor, partial(_watched, call, _FillGaps.apply(call, *weights)), output)


def skip_along(unit: nn.Module, place: tuple[nn.Module, str], beside: nn.Module) -> None:
    """A new weight of `unit` is skipped whenever the module `beside` is."""
    skipped = vars(unit).get(_ATTRIBUTE)
    if skipped and place not in skipped._places and any(owner is beside for owner, _ in skipped._places):
        skipped._places.append(place)
        place[0].register_forward_pre_hook(skipped._note_call)


def forget_removed_weights(model: nn.Module) -> None:
    modules = set(model.modules())
    for skipped in filter(None, (vars(module).get(_ATTRIBUTE) for module in modules)):
        skipped._places = [
            (owner, name) for owner, name in skipped._places if owner in modules and name in owner._parameters
        ]


@dataclass
class _Call:
    """`before` has the nodes of its inputs, and `after` those of the outputs that get a gradient."""

    mesh: DeviceMesh
    weights: Sequence[Tensor]
    hidden: Sequence[bool]
    before: set[Any]
    after: list[Any] = field(default_factory=list)

    def used_only_elsewhere(self) -> list[bool]:
        nodes = nodes_between(self.after, self.before)
        self.after.clear()
        reached = {getattr(node, "variable", None) for node in nodes}
        is_reentrant = any(type(node).__name__ == "CheckpointFunctionBackward" for node in nodes)
        used = [
            weight.requires_grad and (weight in reached or (is_reentrant and is_hidden))
            for weight, is_hidden in zip(self.weights, self.hidden, strict=True)
        ]
        counts = torch.tensor(used, dtype=torch.int32, device=self.weights[0].device)
        for group in self.mesh.get_all_groups():
            dist.all_reduce(counts, group=group)
        return [bool(count) and not own for count, own in zip(counts.tolist(), used, strict=True)]


def _watched(call: _Call, gaps: Tensor, output: Tensor) -> Tensor:
    return _NoteOutput.apply(output, gaps, call) if output.is_floating_point() else output


class _NoteOutput(torch.autograd.Function):
    """Forward: nothing. Backward: notes that the loss depends on this output."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, gaps: Tensor, call: _Call) -> Tensor:
        ctx.call, ctx.node, ctx.nothing = call, output.grad_fn, torch.zeros_like(gaps)
        return output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        ctx.call.after.append(ctx.node)
        return gradient, ctx.nothing, None


class _FillGaps(torch.autograd.Function):
    """Backward: zeros for what only other ranks have used. Runs before the call's own nodes."""

    @staticmethod
    def forward(ctx: Any, call: _Call, *weights: Tensor) -> Tensor:
        ctx.call = call
        return torch.zeros((), device=weights[0].device)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        gaps = zip(ctx.call.weights, ctx.call.used_only_elsewhere(), strict=True)
        return None, *(torch.zeros_like(weight) if is_gap else None for weight, is_gap in gaps)
