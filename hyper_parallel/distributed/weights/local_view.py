"""While its module runs, each DTensor parameter shows as a plain local tensor."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate
from torch.utils.hooks import RemovableHandle

from hyper_parallel.core.collectives import scale_gradient, sum_over_group
from hyper_parallel.core.shard.dtensors import shard_of, with_shard
from hyper_parallel.distributed.weights.recomputation import recompute_in
from hyper_parallel.distributed.weights.reordered_rows.tensor import relabelled

_ATTRIBUTE = "_hyper_parallel_view"
# Up to this many elements, an all-reduce costs more in waiting than in moving.
SMALL_GRADIENT = 2**16


@dataclass(frozen=True)
class Use:
    """How a parameter lies on the tp ranks or on `mesh`, and what this rank computes with."""

    placement: Placement = Replicate()  # noqa: RUF009  (placements are immutable)
    # Each rank uses its replica for other work, so the gradients are parts of a sum.
    partial_gradient: bool = False
    # The dimension, and the ranges along it, that this rank takes from its replica.
    dim: int = 0
    ranges: tuple[range, ...] | None = None
    mesh: DeviceMesh | None = None
    gradient_scale: float = 1.0
    # At rest a fused weight holds its rows in this order, so that a shard has some of each block.
    order: tuple[range, ...] | None = None

    def at_rest(self, whole: Tensor) -> Tensor:
        return torch.cat([whole[rows.start : rows.stop] for rows in self.order]) if self.order else whole

    def local(self, parameter: DTensor) -> Tensor:
        if parameter.device_mesh.ndim > 1:
            raise RuntimeError("this module's weights are gathered only while the model runs; call the model")
        if torch.is_grad_enabled() and parameter.requires_grad:
            local = _ToLocal.apply(parameter, (Partial(),) if self.partial_gradient else parameter.placements)
            local = scale_gradient(local, self.gradient_scale)
        else:
            local = parameter.to_local()
        if self.ranges is None:
            return local
        pieces = [local.narrow(self.dim, piece.start, len(piece)) for piece in self.ranges]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, self.dim)


class LocalView:
    """nn.Module looks a parameter up only when the instance has no attribute of its name."""

    def __init__(self, uses: Mapping[str, Use]) -> None:
        self.uses = uses
        # Parameters that get the gradient in the place of the empty ones of the same names.
        self.stand_ins: dict[str, DTensor] = {}
        self.summed_later: set[str] = set()
        self._sum_hooks: dict[str, RemovableHandle] = {}
        # Local tensors that show in the place of all the module's own.
        self.lent: Mapping[str, Tensor] = {}

    def attach(self, module: nn.Module, readers: Sequence[nn.Module], *, first: bool = True) -> None:
        """The weights show while one of `readers` runs: the module or those around it, outermost first.

        Without `first`, they show after the hooks that are there, such as one that gathers them.
        """
        vars(module)[_ATTRIBUTE], self._readers = self, readers
        self._is_first = first
        self._shown_at: int | None = None
        self._hooks = [
            hook
            for depth, reader in enumerate(readers)
            for hook in (
                reader.register_forward_pre_hook(partial(self._enter, module, depth), prepend=first),
                reader.register_forward_hook(partial(self._leave, module, depth), always_call=True),
            )
        ]
        for depth, reader in enumerate(readers):
            recompute_in(reader, self, partial(self._shown_again, module, depth))

    @contextmanager
    def always_shown(self, module: nn.Module) -> Iterator[None]:
        """Without the hooks, which cost a small module more than its own work."""
        for hook in self._hooks:
            hook.remove()
        try:
            self._show(module)
            yield
        finally:
            self._hide(module)
            self.attach(module, self._readers, first=self._is_first)

    @contextmanager
    def _shown_again(self, module: nn.Module, depth: int, _: Any) -> Iterator[None]:
        with ExitStack() as stack:
            if self._shown_at is None:
                stack.callback(self._leave, module, depth)
                self._enter(module, depth)
            yield

    @contextmanager
    def held(self, module: nn.Module) -> Iterator[None]:
        """Makes the weights plain inputs of a compiled graph. It would be tied to the ids of the hooks."""
        if self._shown_at is not None:
            yield
            return
        with self.always_shown(module), ExitStack() as stack:
            if self.is_changed_by_a_call(module):
                shown = {name: vars(module)[name] for name in self.uses}
                stack.enter_context(module.register_forward_hook(lambda *_: vars(module).update(shown)))
            yield

    def is_changed_by_a_call(self, module: nn.Module) -> bool:
        """The boundaries change what these two show, for one call."""
        return "bias" in self.uses or isinstance(module, nn.Embedding)

    def _enter(self, module: nn.Module, depth: int, *_: Any) -> None:
        if self._shown_at is None or depth <= self._shown_at:
            self._shown_at = depth
            self._show(module)

    def _leave(self, module: nn.Module, depth: int, *_: Any) -> None:
        if depth == self._shown_at:
            self._shown_at = None
            self._hide(module)

    @torch.compiler.disable
    def _show(self, module: nn.Module) -> None:
        self._hide(module)  # an interrupted call skips its hooks
        if self.lent:
            vars(module).update(self.lent)
            return
        parameters = {name: getattr(module, name) for name in self.uses}
        for name, use in self.uses.items():
            # Anew for each call, because `module.to` and `deepcopy` drop a parameter's hooks.
            if use.partial_gradient and torch.is_grad_enabled() and parameters[name].requires_grad:
                if name in self._sum_hooks:
                    self._sum_hooks.pop(name).remove()
                if name not in self.summed_later:
                    self._sum_hooks[name] = parameters[name].register_hook(_sum_if_partial)
        shown = {name: use.local(parameters[name]) for name, use in self.uses.items()}
        for name, stand_in in self.stand_ins.items():
            empty = _ToLocal.apply(stand_in, stand_in.placements)
            shown[name] = empty.reshape_as(shown[name]).to(shown[name])
        vars(module).update(shown)

    def _hide(self, module: nn.Module) -> None:
        for name in self.uses:
            vars(module).pop(name, None)


def use_of(module: nn.Module, name: str) -> Use:
    view = vars(module).get(_ATTRIBUTE)
    return view.uses.get(name, Use()) if view else Use()


def readers_of(module: nn.Module) -> Sequence[nn.Module]:
    view = vars(module).get(_ATTRIBUTE)
    return view._readers if view else [module]


def local_weight(module: nn.Module, name: str) -> Tensor:
    """What the module would compute with, for a caller that doesn't call it."""
    if not (view := vars(module).get(_ATTRIBUTE)) or name in vars(module):
        return getattr(module, name)
    try:
        view._show(module)
        return getattr(module, name)
    finally:
        view._hide(module)


def show_locally(module: nn.Module, name: str, use: Use, readers: Sequence[nn.Module]) -> None:
    """For a parameter that joins a model which is split already."""
    if view := vars(module).get(_ATTRIBUTE):
        view.uses = {**view.uses, name: use}
    else:
        LocalView({name: use}).attach(module, readers, first=False)


def forget_missing_weights(model: nn.Module) -> None:
    for module in model.modules():
        if view := vars(module).get(_ATTRIBUTE):
            view.uses = {name: use for name, use in view.uses.items() if name in module._parameters}
            view.stand_ins = {name: each for name, each in view.stand_ins.items() if name in view.uses}


@contextmanager
def assuming_uses(model: nn.Module, uses: Mapping[tuple[nn.Module, str], Use]) -> Iterator[None]:
    """Inside the block, `use_of` answers for a model that has yet to be split."""
    for module in model.modules():
        own = {name: uses[module, name] for name in module._parameters if (module, name) in uses}
        vars(module)[_ATTRIBUTE] = LocalView(own)
    try:
        yield
    finally:
        for module in model.modules():
            del vars(module)[_ATTRIBUTE]


@contextmanager
def lending(module: nn.Module, tensors: Mapping[str, Tensor]) -> Iterator[None]:
    """Inside the block the module computes with these local tensors, and not with its own."""
    view = vars(module).get(_ATTRIBUTE) or LocalView({})
    shown = {name: vars(module)[name] for name in tensors if name in vars(module)}
    earlier, view.lent = view.lent, tensors
    vars(module).update(tensors)
    try:
        yield
    finally:
        view.lent = earlier
        for name in tensors:
            vars(module).pop(name, None)
        vars(module).update(shown)


def viewed_parameters(model: nn.Module) -> Iterator[tuple[nn.Module, LocalView, str]]:
    for module in model.modules():
        if view := vars(module).get(_ATTRIBUTE):
            yield from ((module, view, name) for name in view.uses)


@contextmanager
def keeping_local_views(model: nn.Module) -> Iterator[None]:
    """For many small calls without gradients, between which the weights stay as and where they are."""
    with ExitStack() as stack:
        for module, view in {module: view for module, view, _ in viewed_parameters(model)}.items():
            if not view.is_changed_by_a_call(module):
                stack.enter_context(view.always_shown(module))
        yield


@contextmanager
def summing_small_gradients_at_the_end(model: nn.Module) -> Iterator[None]:
    """One all-reduce for all the block's backward passes, and not one for each norm in each."""
    earlier: dict[Tensor, Tensor | None] = {}
    views = []
    for module, view, name in viewed_parameters(model):
        weight = getattr(module, name)
        if view.uses[name].partial_gradient and weight.numel() <= SMALL_GRADIENT:
            view.summed_later.add(name)
            views.append(view)
            earlier.setdefault(weight, weight.grad)
            weight.grad = None
    try:
        yield
        _sum_together([weight for weight in earlier if _is_partial(weight.grad)])
    finally:
        for view in views:
            view.summed_later.clear()
        for weight, gradient in earlier.items():
            if weight.grad is None or _is_partial(weight.grad):
                weight.grad = gradient
            elif gradient is not None:
                weight.grad = gradient.add_(weight.grad)


def _is_partial(gradient: Any) -> bool:
    return gradient is not None and gradient.placements[0].is_partial()


def _sum_together(weights: list[Any]) -> None:
    alike = defaultdict(list)
    for weight in weights:
        alike[weight.device_mesh, weight.dtype].append(weight)
    for (mesh, _), members in alike.items():
        flat = torch.cat([shard_of(weight.grad).flatten() for weight in members])
        dist.all_reduce(flat, group=mesh.get_group())
        for weight, total in zip(members, flat.split([weight.numel() for weight in members]), strict=True):
            weight.grad = with_shard(weight, total.view(weight.shape).clone(), weight.placements)


def _sum_if_partial(gradient: DTensor | None) -> DTensor | None:
    """Runs once a backward pass, however often the parameter was used. A skipped module's gets None."""
    if gradient is None:
        return None
    if not gradient.requires_grad and gradient.placements == (Partial(),):
        total = sum_over_group(shard_of(gradient), gradient.device_mesh.get_group())
        return with_shard(gradient, total, (Replicate(),))
    return gradient.redistribute(placements=[Replicate()])


class _ToLocal(torch.autograd.Function):
    """`to_local`, at a part of its cost. `placements` are the gradient's."""

    @staticmethod
    def forward(ctx: Any, parameter: DTensor, placements: tuple[Placement, ...]) -> Tensor:
        ctx.parameter, ctx.placements = parameter, placements
        ctx.set_materialize_grads(False)
        return shard_of(parameter).view_as(shard_of(parameter))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[DTensor | None, None]:
        like = ctx.parameter
        if gradient is None:
            return None, None
        if gradient.requires_grad:  # for a second derivative
            sizes = {"shape": like.shape, "stride": like.stride()}
            whole = DTensor.from_local(gradient.contiguous(), like.device_mesh, ctx.placements, **sizes)
            return relabelled(whole, type(like)), None
        return with_shard(like, gradient.contiguous(), ctx.placements), None
