"""Dealing a length over ranks."""

import torch.nn.functional as F
from torch import Tensor


def chunk_ranges(length: int, count: int) -> list[range]:
    """Each rank's part under `Shard`: as `torch.chunk` cuts, with empty parts for the ranks left over."""
    size = -(-length // count)
    return [range(min(rank * size, length), min((rank + 1) * size, length)) for rank in range(count)]


def chunk_sizes(length: int, count: int) -> list[int]:
    return [len(part) for part in chunk_ranges(length, count)]


def cut_evenly(items: range, count: int) -> list[range]:
    """Parts whose lengths differ by at most one, the longer ones first."""
    size, extra = divmod(len(items), count)
    starts = [part * size + min(part, extra) for part in range(count + 1)]
    return [items[starts[part] : starts[part + 1]] for part in range(count)]


def padded(tensor: Tensor, length: int, dim: int) -> Tensor:
    """With zeros at the end of `dim`."""
    missing = length - tensor.shape[dim]
    return F.pad(tensor, (0, 0) * (tensor.ndim - 1 - dim % tensor.ndim) + (0, missing)) if missing else tensor
