"""`fully_shard`'s two collectives on the CPU, where the ranks can send their shards straight to each other.

gloo's own gather goes through a buffer of its own, and its reduce-scatter is an all-reduce of the whole.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from hyper_parallel.core.direct import is_exchanging_directly, trade, undisturbed

# Outside a training step, smaller shards keep the collective that a profile or a snapshot shows by name.
_LARGE_BYTES = 2**21


def _goes_directly(shard: Tensor) -> bool:
    return is_exchanging_directly() or shard.nbytes >= _LARGE_BYTES


class _Collective:
    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)


class _AllGather(_Collective):
    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: ProcessGroup, async_op: bool = False
    ) -> Any:
        if not _goes_directly(input_tensor):
            with undisturbed(group):
                return dist.all_gather_single(output_tensor, input_tensor, group=group, async_op=async_op)
        parts = output_tensor.chunk(group.size())
        if parts[group.rank()].data_ptr() != input_tensor.data_ptr():
            parts[group.rank()].copy_(input_tensor)
        trade([input_tensor] * group.size(), parts, group)
        return None


class _ReduceScatter(_Collective):
    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: ProcessGroup,
        op: Any,
        async_op: bool = False,
    ) -> Any:
        if not _goes_directly(output_tensor) or op not in (dist.ReduceOp.SUM, dist.ReduceOp.AVG):
            with undisturbed(group):
                return dist.reduce_scatter_single(output_tensor, input_tensor, op, group, async_op)
        ranks, rank, parts = group.size(), group.rank(), input_tensor.chunk(group.size())
        in_place = {(rank + 1) % ranks: output_tensor, rank: parts[rank]}  # these two need no buffer
        arrived = [
            in_place[peer] if peer in in_place else torch.empty_like(parts[peer]) for peer in range(ranks)
        ]
        trade(parts, arrived, group)
        for part in (part for part in arrived if part is not output_tensor):
            output_tensor += part
        if op == dist.ReduceOp.AVG:
            output_tensor /= ranks
        return None


def use_cpu_collectives(unit: Any) -> None:
    unit.set_custom_all_gather(_AllGather())
    unit.set_custom_reduce_scatter(_ReduceScatter())
