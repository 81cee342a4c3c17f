"""On gloo, ranks that just send each other a tensor are done sooner than by a collective.

A collective passes through a worker thread, and through several rounds. Only loops whose ranks have compared
their inputs send small tensors so, since a mailbox doesn't notice a message of another length.
"""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

# What a rank may send to all its peers together. With one peer, a collective would send as much.
_MOST_BYTES = 2**18
# From this size on, a collective's copies cost more than its rounds, so two ranks trade in any call.
_LARGE_BYTES = 2**18
# Only gloo's transport for Linux is known to take a message that is shorter than the receiver's buffer.
_MAILBOX_BYTES = 2**16 if sys.platform == "linux" else 0
_TAG, _MAILBOX_TAG = 0x4850, 0x4851
_is_on = ContextVar("exchanging_directly", default=False)


class _Mailbox:
    """A receive that is posted ahead. gloo sends only once it has heard of one, which costs a round trip."""

    def __init__(self, group: ProcessGroup, peer: int) -> None:
        with torch.inference_mode(False):  # it outlives the call
            self._buffer, self._peer = torch.empty(_MAILBOX_BYTES, dtype=torch.uint8, device="cpu"), peer
        self._arrival: Any = None

    def take(self, group: ProcessGroup, like: Tensor) -> Tensor:
        (self._arrival or self._post(group)).wait()
        message = self._buffer[: like.nbytes].view(like.dtype).view(like.shape).clone()
        # A receive that outlived the profile it began in would write to that profile's freed memory.
        self._arrival = None if torch.autograd._profiler_enabled() else self._post(group)  # private
        return message

    def _post(self, group: ProcessGroup) -> Any:
        return group.recv([self._buffer], self._peer, _MAILBOX_TAG)


_mailboxes: WeakKeyDictionary[ProcessGroup, dict[int, _Mailbox]] = WeakKeyDictionary()
_threads_by_group: WeakKeyDictionary[ProcessGroup, list[int]] = WeakKeyDictionary()


@contextmanager
def exchanging_directly() -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(_is_on.reset, _is_on.set(True))
        _keep_from_preempting(_socket_threads(), stack)
        yield


@contextmanager
def undisturbed(group: ProcessGroup) -> Iterator[None]:
    """For one exchange outside `exchanging_directly`."""
    with ExitStack() as stack:
        if not _is_on.get():
            if group not in _threads_by_group:
                _threads_by_group[group] = _socket_threads()
            _keep_from_preempting(_threads_by_group[group], stack)
        yield


def _socket_threads() -> list[int]:
    """gloo's, in this process. None are found except on Linux."""
    found = []
    for thread in Path("/proc/self/task").glob("*"):
        with suppress(OSError):  # it has ended
            if (thread / "comm").read_bytes().startswith(b"gloo_tcp_loop"):
                found.append(int(thread.name))
    return found


def _keep_from_preempting(threads: list[int], stack: ExitStack) -> None:
    """They would interrupt a sender that holds their lock, and spin for a whole time slice."""
    for thread in threads:
        with suppress(OSError):  # it has ended, or a sandbox forbids this
            os.stat(f"/proc/self/task/{thread}")  # noqa: PTH116  (its id may be another process's by now)
            if os.sched_getscheduler(thread) == os.SCHED_OTHER:
                os.sched_setscheduler(thread, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(_schedule_as_usual, thread)


def _schedule_as_usual(thread: int) -> None:
    with suppress(OSError):
        os.sched_setscheduler(thread, os.SCHED_OTHER, os.sched_param(0))


def is_exchanging_directly() -> bool:
    return _is_on.get()


def is_direct(tensor: Tensor, group: ProcessGroup) -> bool:
    peers = group.size() - 1
    is_small = peers == 1 or peers * tensor.nbytes <= _MOST_BYTES
    is_wanted = _is_on.get() or tensor.nbytes >= _LARGE_BYTES
    return is_wanted and tensor.is_cpu and bool(tensor.numel()) and is_small


def from_each_rank(own: Tensor, group: ProcessGroup) -> list[Tensor]:
    """All ranks' tensors, which have one shape."""
    own, rank, ranks = own.contiguous(), group.rank(), range(group.size())
    if not is_direct(own, group):
        gathered = [torch.empty_like(own) for _ in ranks]
        with undisturbed(group) if own.is_cpu else nullcontext():
            dist.all_gather(gathered, own, group=group)
        return gathered
    if own.nbytes > _MAILBOX_BYTES:
        gathered = [own if peer == rank else torch.empty_like(own) for peer in ranks]
        trade([own] * group.size(), gathered, group)
        return gathered
    peers = [peer for peer in ranks if peer != rank]
    if group not in _mailboxes:
        _mailboxes[group] = {peer: _Mailbox(group, peer) for peer in peers}
    transfers = [group.send([own], peer, _MAILBOX_TAG) for peer in peers]
    gathered = [own if peer == rank else _mailboxes[group][peer].take(group, own) for peer in ranks]
    for transfer in transfers:
        transfer.wait()
    return gathered


def trade(leaving: Sequence[Tensor], arriving: Sequence[Tensor], group: ProcessGroup) -> None:
    """Both have a contiguous tensor for each rank. The own ones stay as they are."""
    peers = [peer for peer in range(group.size()) if peer != group.rank()]
    with undisturbed(group):
        transfers = [group.recv([arriving[peer]], peer, _TAG) for peer in peers]
        transfers += [group.send([leaving[peer]], peer, _TAG) for peer in peers]
        for transfer in transfers:
            transfer.wait()
