"""How the two factors of a LoRA layer lie on the ranks, and the collectives that they need.

The base layer keeps its own. A factor is cut along the side that it shares with the base layer's weight, and
the other one is a replica. So only the few features between the factors travel in addition.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import Shard

from hyper_parallel.core.collectives import sum_over_group
from hyper_parallel.distributed.adapters.wrappers import peft_classes
from hyper_parallel.distributed.tensor_parallel.boundaries import (
    EnterBlock,
    JoinVocabulary,
    LookUpOwnRows,
    SumRows,
    boundary_of,
)
from hyper_parallel.distributed.tensor_parallel.linears import is_linear, output_dim
from hyper_parallel.distributed.tensor_parallel.slice_boundaries import EnterLinears, ExchangeRows
from hyper_parallel.distributed.weights.local_view import Use, use_of
from hyper_parallel.distributed.weights.parameters import SHARED_WORK, WHOLE


class NewWeight(NamedTuple):
    """The parameter `name` of `owner`, which shows while one of `readers` runs.

    It is sharded over the same data ranks as the parameter `beside`.
    """

    owner: nn.Module
    name: str
    use: Use
    readers: list[nn.Module]
    beside: tuple[nn.Module, str]


def cut_dim(use: Use) -> int | None:
    if isinstance(use.placement, Shard):
        return use.placement.dim
    return None if use.ranges is None else use.dim


def along(use: Use, dim: int) -> Use:
    """The same cut, of another dimension."""
    return replace(use, placement=Shard(dim)) if isinstance(use.placement, Shard) else replace(use, dim=dim)


def why_not(layer: Any) -> str | None:
    base, kinds = layer.get_base_layer(), peft_classes(layer)
    if type(layer).__module__ != "peft.tuners.lora.layer" or "MultiheadAttention" in kinds:
        return f"peft gives it a {type(layer).__module__}.{type(layer).__name__}"
    if "ParamWrapper" in kinds:
        return None
    if (use := use_of(base, "weight")).mesh:
        return "it is a part of batched experts; name their weights in target_parameters"
    if cut_dim(use) is not None and not (is_linear(base) or isinstance(base, nn.Embedding)):
        return f"tp splits this {type(base).__name__}"
    return None


def factors_of(layer: Any, adapter: str) -> Iterator[NewWeight]:
    base = layer.get_base_layer()
    use, beside = use_of(base, "weight"), (base, "weight")
    if adapter in layer.lora_embedding_A:
        # An embedding that is cut by features gives them whole, and so does its adapter.
        of_b = use if cut_dim(use) is None else WHOLE
        of_a = along(use, 1) if boundary_of(base, LookUpOwnRows) else of_b
        yield NewWeight(layer.lora_embedding_A, adapter, of_a, [layer], beside)
        yield NewWeight(layer.lora_embedding_B, adapter, of_b, [layer], beside)
    elif adapter in layer.lora_A:
        for factor, own in zip((layer.lora_A[adapter], layer.lora_B[adapter]), _uses(base), strict=True):
            for name, _ in factor.named_parameters():
                yield NewWeight(factor, name, own, [factor], beside)


def _uses(base: nn.Module) -> tuple[Use, Use]:
    use = use_of(base, "weight")
    if summing := boundary_of(base, SumRows):
        return along(use, 1), SHARED_WORK if summing.by_tokens else WHOLE
    if cut_dim(use) is None:
        return WHOLE if _entry(base) else use, use
    assert cut_dim(use) == output_dim(base, "weight")
    return WHOLE if _entry(base) else SHARED_WORK, along(use, 0)


def _entry(base: nn.Module) -> EnterBlock | EnterLinears | None:
    """Where the ranks' work parts at this layer, and not at a block around it."""
    return boundary_of(base, EnterBlock) or boundary_of(base, EnterLinears)


def attach_boundaries(layer: Any, adapter: str) -> None:
    base = layer.get_base_layer()
    if look_up := boundary_of(base, LookUpOwnRows):
        vars(layer)["_embed"] = partial(_embed_own_rows, base, look_up)  # private to peft
    if adapter not in layer.lora_A:
        return
    first, second = layer.lora_A[adapter], layer.lora_B[adapter]
    if summing := boundary_of(base, SumRows):
        summing.sum_in_the_call(base)
        replace(summing, _bias=[]).attach(first, first)
    if exchange := boundary_of(base, ExchangeRows):
        exchange.attach(second)
    if entry := _entry(base):
        EnterBlock(entry.mesh).attach(second)
    if join := boundary_of(base, JoinVocabulary):
        join.attach(second)


def reads_a_slice(layer: Any) -> bool:
    """Whether each tp rank gives the layer other input features."""
    summing = boundary_of(layer.get_base_layer(), SumRows)
    return summing is not None and not summing.cuts_input


def _embed_own_rows(
    base: nn.Embedding, look_up: LookUpOwnRows, ids: Tensor, table: Tensor, **_: Any
) -> Tensor:
    rows = look_up.rows
    foreign = (ids < rows.start) | (ids >= rows.stop)
    table = table if rows else table.sum(0, keepdim=True)  # which keeps an empty shard in the graph
    found = F.embedding((ids - rows.start).masked_fill(foreign, 0), table, base.padding_idx)
    return sum_over_group(found.masked_fill(foreign.unsqueeze(-1), 0), look_up.mesh.get_group())
