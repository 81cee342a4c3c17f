"""Keeps `fully_shard` right under autocast, in inference mode, after an error, through a cast and a copy."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule


class FsdpGuards:
    def __init__(self) -> None:
        self._has_run = False

    def attach(self, model: nn.Module) -> None:
        """Comes after `fully_shard`, whose hooks then lie inside these."""
        model.register_forward_pre_hook(self._before, prepend=True)
        model.register_forward_hook(self._after, always_call=True)
        vars(model)["_apply"] = partial(self._convert, model)  # private; `to`, `half` and the rest call it
        vars(model)["__deepcopy__"] = _refuse_to_copy

    def _convert(
        self, model: nn.Module, convert: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any
    ) -> Any:
        forms = {(each.dtype, each.device) for each in model.parameters()} if self._has_run else set()
        for dtype, device in forms:
            if (wanted := convert(torch.empty(0, dtype=dtype, device=device)).dtype) != dtype:
                raise NotImplementedError(
                    f"under dp, fsdp and cp a model that has run can't change from {dtype} to {wanted}; "
                    "cast it before its first call, or use torch.autocast"
                )
        return type(model)._apply(model, convert, *args, **kwargs)

    @torch.compiler.disable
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


def _refuse_to_copy(memo: Any) -> None:
    raise NotImplementedError(
        "under dp, fsdp and cp a model can't be copied; for a reference or an averaged model, call "
        "hyper_parallel.from_pretrained again, or copy the model before parallelize and split both"
    )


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
