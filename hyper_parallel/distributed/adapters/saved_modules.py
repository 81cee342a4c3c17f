"""`modules_to_save`. peft's copy holds the weights, and the original computes with them.

The original has the collectives, and the hooks of the split loss. A deep copy of those would take along the
whole model.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import nn

from hyper_parallel.distributed.adapters.lora_layers import NewWeight
from hyper_parallel.distributed.common.wrapping import changed
from hyper_parallel.distributed.tensor_parallel.boundaries import share_boundaries
from hyper_parallel.distributed.weights.local_view import lending, readers_of, use_of


def why_not(original: nn.Module, around: Sequence[nn.Module]) -> str | None:
    """Activation checkpointing may run a layer or a block again, and would do so with the frozen weights."""
    if any(original.children()) and any(
        isinstance(each, nn.ModuleList) for each in (*around, *original.modules())
    ):
        return "modules_to_save takes no layer or block; name the linears and norms in it"
    if any(use_of(original, name).mesh for name, _ in original.named_parameters(recurse=False)):
        return "modules_to_save takes no experts that ep or tp deals; name them in target_parameters"
    return None


def weights_of(wrapper: Any, adapter: str) -> Iterator[NewWeight]:
    for original, own in _pairs(wrapper.original_module, wrapper.modules_to_save[adapter]):
        # The original's parts show their weights only for the call, so the copy's are shown ahead of it.
        outside = set(readers_of(original)).difference(wrapper.original_module.modules())
        readers = [
            *(each for each in readers_of(original) if each in outside),
            wrapper.modules_to_save[adapter],
        ]
        for name, _ in own.named_parameters(recurse=False):
            yield NewWeight(own, name, use_of(original, name), readers, (original, name))


def attach(wrapper: Any, adapter: str) -> None:
    original, own = wrapper.original_module, wrapper.modules_to_save[adapter]
    vars(own)["forward"] = partial(_run, original, own)
    for pair in _pairs(original, own):
        share_boundaries(*pair)  # for an adapter on the copy, once merging has put it in the original's place


def _run(original: nn.Module, own: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    with ExitStack() as stack:
        for part, own_part in _pairs(original, own):
            named = (*own_part.named_parameters(recurse=False), *own_part.named_buffers(recurse=False))
            stack.enter_context(lending(part, {name: getattr(own_part, name) for name, _ in named}))
            stack.enter_context(changed(part, "training", own_part.training))
        return original(*args, **kwargs)


def _pairs(original: nn.Module, own: nn.Module) -> Iterator[tuple[nn.Module, nn.Module]]:
    return ((original.get_submodule(name), part) for name, part in own.named_modules())
