"""A process group of any size in one process, whose collectives do nothing. torch's is private."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist


@contextmanager
def pretending_to_be(rank: int, world_size: int) -> Iterator[None]:
    from torch.testing._internal.distributed import fake_pg  # registers the back end

    if dist.is_initialized():
        raise ValueError("a plan is made without ranks, but a process group is running")
    hook = sys.excepthook  # torch wraps it in one that prints the rank
    dist.init_process_group("fake", rank=rank, world_size=world_size, store=fake_pg.FakeStore())
    try:
        yield
    finally:
        dist.destroy_process_group()
        sys.excepthook = hook
