"""Keeps gloo's threads from taking the cores that the ranks compute on."""

import contextlib
import os
import sys
from datetime import timedelta
from typing import Any

import torch.distributed as dist


def keep_from_preempting() -> None:
    """On busy cores they would interrupt the sender, and double a small collective's time."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # a sandbox may forbid it
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def share_one_socket_thread() -> None:
    """Each group would start one that wakes every 10 ms, and a pool keeps the groups of all its meshes.

    `new_group` passes gloo no options, and torch has no public name for them.
    """
    backend: Any = dist.ProcessGroupGloo
    usual = backend.__init__
    made_as_usual: list[Any] = []

    def init(self: Any, store: dist.Store, rank: int, size: int, *args: Any, **kwargs: Any) -> None:
        match [*args, *kwargs.values()]:
            case [timedelta() as timeout] if made_as_usual:
                options, first = backend._Options(), made_as_usual[0]
                options._devices, options._threads, options._timeout = first._devices, first._threads, timeout
                usual(self, store, rank, size, options)
            case _:
                usual(self, store, rank, size, *args, **kwargs)
                made_as_usual.append(self.options)

    backend.__init__ = init
