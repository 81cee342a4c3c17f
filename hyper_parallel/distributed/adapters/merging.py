"""Adds an adapter to the base layer's weight, or takes it out again. Each rank writes its own shard."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hyper_parallel.distributed.weights.parameters import shadowed, whole_of
from hyper_parallel.distributed.weights.reordered_rows.tensor import parts_of


def attach(layer: Any) -> None:
    vars(layer).update(merge=partial(_merge, layer), unmerge=partial(_unmerge, layer))


def _merge(layer: Any, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
    from peft.tuners.tuners_utils import check_adapters_to_merge

    for adapter in check_adapters_to_merge(layer, adapter_names):
        if adapter in layer.lora_A or adapter in layer.lora_embedding_A:
            _add(layer, adapter, 1, safe_merge)
            layer.merged_adapters.append(adapter)


def _unmerge(layer: Any) -> None:
    while layer.merged_adapters:
        _add(layer, layer.merged_adapters.pop(), -1, only_if_finite=False)


@torch.no_grad()
def _add(layer: Any, adapter: str, sign: int, only_if_finite: bool) -> None:
    base = layer.get_base_layer()
    weight = getattr(base, getattr(layer, "parameter_name", "weight"))
    if layer.lora_bias[adapter] and base.bias is None:
        raise RuntimeError(
            f"the adapter {adapter} has lora_bias, and its base layer no bias to merge it into"
        )
    if weight.is_meta:  # of another stage
        return
    updates = [(weight, _whole_update(layer, adapter))]
    if layer.lora_bias[adapter]:
        updates.append((base.bias, whole_of(layer.lora_B[adapter].bias) * layer.scaling[adapter]))
    if only_if_finite and not all(update.to(target.dtype).isfinite().all() for target, update in updates):
        raise ValueError(f"the adapter {adapter} has values that are not finite, so it was not merged")
    for target, update in updates:
        for part in parts_of(target):
            if part.box.size:
                part.values.add_(part.box.of(update).to(part.values.device), alpha=sign)


def _whole_update(layer: Any, adapter: str) -> Tensor:
    if adapter in layer.lora_A:
        places = [(layer.lora_A[adapter], "weight"), (layer.lora_B[adapter], "weight")]
    else:
        places = [(layer.lora_embedding_A, adapter), (layer.lora_embedding_B, adapter)]
    with ExitStack() as stack:
        for owner, name in places:
            stack.enter_context(shadowed(owner, {name: whole_of(owner.get_parameter(name))}))
        return layer.get_delta_weight(adapter)
