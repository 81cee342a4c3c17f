"""What mixed precision needs beside `fully_shard`'s policy, which casts only the weights."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from hyper_parallel.distributed.common.wrapping import Forward, wrap_forward


@dataclass(frozen=True)
class MixedPrecision:
    """Autocast covers the float32 that is no weight: buffers, pixels and modules that were added later."""

    device_type: str
    dtype: torch.dtype

    def attach(self, model: Any, towers: Collection[nn.Module], in_float32: Collection[nn.Module]) -> None:
        # `generate` runs these outside the model's own call.
        encoders = [model.get_encoder()] if getattr(model.config, "is_encoder_decoder", False) else []
        for module in (*towers, *encoders, model):
            wrap_forward(module, self._run_narrow)
        for module in in_float32:
            wrap_forward(module, self._run_wide)
        model.register_forward_pre_hook(_note_thawed_units, prepend=True)

    def _run_narrow(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        for name in ("inputs_embeds", "decoder_inputs_embeds"):
            if isinstance(kwargs.get(name), Tensor):
                kwargs[name] = kwargs[name].to(self.dtype)
        with torch.autocast(self.device_type, self.dtype):
            return forward(*args, **kwargs)

    def _run_wide(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        with torch.autocast(self.device_type, enabled=False):
            return forward(*args, **kwargs)


def kept_in_float32(model: Any, dtype: torch.dtype) -> dict[nn.Module, bool]:
    """The innermost modules with a weight that transformers never loads in `dtype`, such as a router.

    Each with whether that holds for all its weights.
    """
    globs = model._get_dtype_plan(dtype) if hasattr(model, "_get_dtype_plan") else ()  # private
    patterns = [re.compile(glob.replace("*", ".*")) for glob in globs]
    holders = Counter(weight for _, weight in model.named_parameters(remove_duplicate=False))
    kept = {}
    for prefix, module in model.named_modules():
        weights = dict(module.named_parameters(prefix, recurse=False))
        matches = [any(pattern.search(name) for pattern in patterns) for name in weights]
        is_tied = any(holders[weight] > 1 for weight in weights.values())
        if any(matches) and not is_tied and not any(module.children()):
            kept[module] = all(matches)
    return kept


@torch.compiler.disable
def _note_thawed_units(model: nn.Module, args: Any) -> None:
    """`fully_shard` settles its gradients' dtypes at the first call, and for a frozen unit not at all."""
    if torch.is_grad_enabled():
        for unit in (module for module in model.modules() if isinstance(module, FSDPModule)):
            for group in unit._get_fsdp_state()._fsdp_param_groups:  # private
                if getattr(group, "_orig_dtype", None) is None:
                    group._init_mp_dtypes()
