"""Lets `torch.compile` take a layer as one graph, by doing ahead of it what the compiler can't trace."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from hyper_parallel.distributed.common.random_streams import RandomStreams, has_noise
from hyper_parallel.distributed.common.wrapping import Forward, installed_forwards
from hyper_parallel.distributed.weights.local_view import readers_of, viewed_parameters
from hyper_parallel.distributed.weights.parameters import shadowed


class CompiledLayers:
    """Does nothing in a call that is not compiled."""

    def __init__(self, streams: RandomStreams) -> None:
        self._streams = streams
        self._held: ExitStack | None = None

    def attach(self, model: nn.Module) -> None:
        for layer in layers_of(model):
            layer.register_forward_pre_hook(self._before)  # after `fully_shard`'s, which gathers the weights
            layer.register_forward_hook(self._after, always_call=True)

    def _before(self, layer: nn.Module, args: Any) -> None:
        if torch.compiler.is_compiling():
            self._prepare(layer)

    @torch.compiler.disable
    def _prepare(self, layer: nn.Module) -> None:
        self._after()  # an interrupted call skips its hooks
        self._streams.is_quiet = not has_noise(layer)
        if layer.training and getattr(layer, "gradient_checkpointing", False):
            # torch can't compile ordered collectives in a checkpoint. The views' hooks keep it from trying.
            return
        units = [part for part in layer.modules() if isinstance(part, FSDPModule) and part is not layer]
        ungathered = {part for unit in units for part in unit.modules()}
        views = {module: view for module, view, _ in viewed_parameters(layer)}
        self._held = ExitStack()
        for module, view in views.items():
            if ungathered.isdisjoint([module, *readers_of(module)]):
                self._held.enter_context(view.held(module))
        for module, forward in installed_forwards(layer).items():
            if module is not layer:
                self._held.enter_context(shadowed(module, {"forward": _as_a_function(forward)}))

    @torch.compiler.disable
    def _after(self, *_: Any) -> None:
        self._streams.is_quiet = False
        if held := self._held:
            self._held = None
            held.close()


def _as_a_function(wrapped: Forward) -> Forward:
    """The compiler knows a function by its code. Any other `forward` would give each layer its own graph."""

    def forward(*args: Any, **kwargs: Any) -> Any:
        return wrapped(*args, **kwargs)

    vars(forward)["__wrapped__"] = wrapped
    return forward


def layers_of(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost lists."""
    for child in module.children():
        if not isinstance(module, nn.ModuleList) or isinstance(child, nn.ModuleList):
            yield from layers_of(child)
        elif any(child.children()):
            yield child
