"""On gloo, ranks that just send each other a tensor are done sooner than by a collective.

A collective passes through a worker thread, and through several rounds. Only loops whose ranks have compared
their inputs use this, since a receive doesn't notice a shorter message.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

# What a rank may send to all its peers together. With one peer, a collective would send as much.
_MOST_BYTES = 2**18
_TAG = 0x4850
_is_on = ContextVar("exchanging_directly", default=False)


@contextmanager
def exchanging_directly() -> Iterator[None]:
    token = _is_on.set(True)
    try:
        yield
    finally:
        _is_on.reset(token)


def is_direct(tensor: Tensor, group: ProcessGroup) -> bool:
    peers = group.size() - 1
    return (
        _is_on.get()
        and tensor.is_cpu
        and bool(tensor.numel())
        and (peers == 1 or peers * tensor.nbytes <= _MOST_BYTES)
    )


def from_each_rank(own: Tensor, group: ProcessGroup) -> list[Tensor]:
    """All ranks' tensors, which have one shape."""
    own, rank = own.contiguous(), group.rank()
    if not is_direct(own, group):
        gathered = [torch.empty_like(own) for _ in range(group.size())]
        dist.all_gather(gathered, own, group=group)
        return gathered
    gathered = [own if peer == rank else torch.empty_like(own) for peer in range(group.size())]
    peers = [peer for peer in range(group.size()) if peer != rank]
    transfers = [group.recv([gathered[peer]], peer, _TAG) for peer in peers]
    transfers += [group.send([own], peer, _TAG) for peer in peers]
    for transfer in transfers:
        transfer.wait()
    return gathered
