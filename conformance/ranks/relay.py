"""What torchrun's processes do: each keeps one rank of every pool, and the first passes the judge's word on.

The ranks are their children, so that a port which hangs or dies costs one case and not the job. Between
nodes, all goes through torch.distributed's own object messages; nothing of ours listens on a network.
"""

import contextlib
import threading
from multiprocessing.connection import Listener
from typing import Any

import torch.distributed as dist

from conformance.ranks.cluster import LAUNCH
from conformance.ranks.launcher import Launcher
from conformance.ranks.worker import Worker, WorkerFiles

_CLOSE_ALL = "close all"
# A worker's files, which name it; one of its methods; the arguments.
Request = tuple[WorkerFiles | None, str, tuple[Any, ...]]
# A value, or else what went wrong.
Answer = tuple[Any, str | None]


class Seat:
    """The workers under one of torchrun's processes."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self._workers: dict[WorkerFiles | None, Worker] = {}

    def answer(self, request: Request) -> Answer:
        try:
            return self._do(*request), None
        except OSError as error:
            return None, repr(error)

    def _do(self, files: WorkerFiles | None, method: str, args: tuple[Any, ...]) -> Any:
        if method == LAUNCH:
            worker = self._launcher.launch(*args)
            self._workers[worker.files] = worker
            return worker.files
        if method == _CLOSE_ALL:
            while self._workers:
                self._workers.popitem()[1].close()
            return None
        worker = self._workers.pop(files) if method == "close" else self._workers[files]
        return getattr(worker, method)(*args)


def follow(seat: Seat) -> int:
    """In every process but the first. Returns pytest's exit code."""
    while not isinstance(request := _receive(0), int):
        dist.send_object_list([seat.answer(request)], dst=0)
    return request


class Relay:
    """In the first process, on a thread beside pytest."""

    def __init__(self, seat: Seat, address: str) -> None:
        self._seat = seat
        self._listener = Listener(address, "AF_UNIX")
        self._turn = threading.Lock()
        threading.Thread(target=self._serve, daemon=True).start()

    def finish(self, exit_code: int) -> None:
        self._turn.acquire()  # for good: the thread must not be inside gloo when the process exits
        self._listener.close()
        for number in range(1, dist.get_world_size()):
            with contextlib.suppress(RuntimeError):  # that node is gone
                dist.send_object_list([exit_code], dst=number)

    def _serve(self) -> None:
        while True:
            with self._listener.accept() as judge, contextlib.suppress(EOFError, OSError):
                while True:
                    judge.send(self._pass_on(*judge.recv()))
            # The next judge knows nothing of this one's ranks.
            for number in range(dist.get_world_size()):
                self._pass_on(number, (None, _CLOSE_ALL, ()))

    def _pass_on(self, number: int, request: Request) -> Answer:
        with self._turn:
            if number == 0:
                return self._seat.answer(request)
            try:
                dist.send_object_list([request], dst=number)
                return _receive(number)
            except RuntimeError as error:
                return None, str(error).partition("\n")[0]


def _receive(source: int) -> Any:
    received = [None]
    dist.recv_object_list(received, src=source)
    return received[0]
