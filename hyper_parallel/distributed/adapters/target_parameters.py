"""LoRA on a bare weight, such as batched experts or a router. A rank adds the update of its own part.

peft would do that by a parametrization of the whole weight, which takes it away from `fully_shard`.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import Replicate

from hyper_parallel.core.cuts import chunk_ranges
from hyper_parallel.distributed.adapters.lora_layers import NewWeight, cut_dim
from hyper_parallel.distributed.common.wrapping import Forward
from hyper_parallel.distributed.weights.local_view import Use, local_weight, use_of
from hyper_parallel.distributed.weights.parameters import shadowed, split_use


def why_not(layer: Any) -> str | None:
    use = use_of(layer.get_base_layer(), layer.parameter_name)
    if layer.get_param().ndim == 3 and cut_dim(use) is not None and not use.mesh:
        return f"tp cuts its {layer.parameter_name}, and not by experts"
    return None


def factors_of(layer: Any, adapter: str) -> Iterator[NewWeight]:
    if adapter in layer.lora_A:
        beside = layer.get_base_layer(), layer.parameter_name
        factors = layer.lora_A[adapter], layer.lora_B[adapter]
        for factor, use in zip(factors, _uses(layer, use_of(*beside), layer.r[adapter]), strict=True):
            yield NewWeight(factor, "weight", use, [factor], beside)


def _uses(layer: Any, use: Use, rank: int) -> tuple[Use, Use]:
    if (dim := cut_dim(use)) is None:
        return use, use
    shared = Use(partial_gradient=True, mesh=use.mesh, gradient_scale=use.gradient_scale)
    if layer.get_param().ndim == 2:
        return (shared, use) if dim == 0 else (use, shared)
    assert use.mesh
    count, place = layer.num_experts, use.mesh.get_local_rank()
    dealt = chunk_ranges(count, use.mesh.size())
    # The first factor has each expert's rows together. The second has the experts' columns interleaved,
    # which no placement can say, so it is a replica.
    rows: list[tuple[range, ...]] = [(range(own.start * rank, own.stop * rank),) for own in dealt]
    first = split_use(0, count * rank, rows, place)
    own = dealt[place]
    columns = tuple(range(start + own.start, start + own.stop) for start in range(0, count * rank, count))
    return (
        replace(first, mesh=use.mesh, gradient_scale=use.gradient_scale),
        replace(shared, placement=Replicate(), dim=1, ranges=columns),
    )


def attach(layer: Any) -> None:
    vars(layer)["_activate_lora"] = partial(_with_updates, layer)  # private to peft


@contextmanager
def _with_updates(layer: Any, adapters: Sequence[str]) -> Iterator[None]:
    """Inside the base layer's hooks, which gather its weights and show their local parts."""
    base = layer.get_base_layer()
    own = [adapter for adapter in adapters if adapter in layer.lora_A]
    with shadowed(base, {"forward": partial(_run, layer, own, base.forward)}):
        yield


def _run(layer: Any, adapters: Sequence[str], forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    base = layer.get_base_layer()
    weight = getattr(base, layer.parameter_name)
    with torch.autocast(weight.device.type, enabled=False):
        for adapter in adapters:
            weight = _updated(layer, adapter, weight)
    with shadowed(base, {layer.parameter_name: weight}):
        return forward(*args, **kwargs)


def _updated(layer: Any, adapter: str, weight: Tensor) -> Tensor:
    first, second = (local_weight(each[adapter], "weight") for each in (layer.lora_A, layer.lora_B))
    rank, scaling = layer.r[adapter], layer.scaling[adapter]
    if weight.ndim == 2:
        return weight + (second @ first * scaling).to(weight.dtype)
    first_ERI = first.unflatten(0, (len(weight), rank)).to(weight.dtype)
    second_EOR = second.unflatten(1, (rank, len(weight))).permute(2, 0, 1).to(weight.dtype)
    if getattr(layer.get_base_layer(), "is_transposed", False):
        return torch.baddbmm(weight, first_ERI.mT, second_EOR.mT, alpha=scaling)
    return torch.baddbmm(weight, second_EOR, first_ERI, alpha=scaling)
