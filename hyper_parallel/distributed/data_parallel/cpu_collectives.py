"""`fully_shard`'s two collectives on the CPU, where the ranks send large shards straight to each other.

gloo's own gather goes through a buffer of its own, and its reduce-scatter is an all-reduce of the whole.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from hyper_parallel.core.direct import LARGE_BYTES, trade, undisturbed


class _Collective:
    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)


class _AllGather(_Collective):
    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: ProcessGroup, async_op: bool = False
    ) -> Any:
        if input_tensor.nbytes < LARGE_BYTES:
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
        if output_tensor.nbytes < LARGE_BYTES or op not in (dist.ReduceOp.SUM, dist.ReduceOp.AVG):
            with undisturbed(group):
                return dist.reduce_scatter_single(output_tensor, input_tensor, op, group, async_op)
        ranks, rank, parts = group.size(), group.rank(), input_tensor.chunk(group.size())
        arrived = [
            parts[rank]
            if peer == rank
            else output_tensor
            if peer == (rank + 1) % ranks
            else torch.empty_like(part)
            for peer, part in enumerate(parts)
        ]
        trade(parts, arrived, group)
        for part in (part for part in arrived if part is not output_tensor):
            output_tensor += part
        if op == dist.ReduceOp.AVG:
            output_tensor /= ranks
        return None


def send_large_shards_directly(unit: Any) -> None:
    unit.set_custom_all_gather(_AllGather())
    unit.set_custom_reduce_scatter(_ReduceScatter())
