"""Keeps `fully_shard` right under autocast, under inference mode and after an error."""

from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule


class FsdpGuards:
    def __init__(self) -> None:
        self._has_run = False

    def attach(self, model: nn.Module) -> None:
        """Comes after `fully_shard`, whose hooks then lie inside these."""
        model.register_forward_pre_hook(self._before, prepend=True)
        model.register_forward_hook(self._after, always_call=True)

    def _before(self, model: nn.Module, args: Any) -> None:
        # The gradient of a cast from an earlier call would arrive after its layer's have been reduced.
        torch.clear_autocast_cache()
        if torch.is_inference_mode_enabled() and not self._has_run:
            with torch.inference_mode(False):  # the first gather makes tensors that all later ones reuse
                for unit in (module for module in model.modules() if isinstance(module, FSDPModule)):
                    unit.unshard()
                    unit.reshard()
        self._has_run = True

    def _after(self, model: nn.Module, args: Any, output: Any) -> None:
        if output is None:
            recover(model)


def recover(module: nn.Module) -> None:
    """An error leaves gathered parameters in the place of those that have the gradients."""
    if isinstance(module, FSDPModule):
        in_use = set(module.parameters())
        module.reset_iter_state()
        for gathered in in_use.difference(module.parameters()):  # or the next step would count its gradient
            gathered.grad = None
    else:
        for child in module.children():
            recover(child)
