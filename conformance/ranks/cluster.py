"""The judge's handle on ranks that live under torchrun's processes. Free of torch.

It speaks only to the first of those processes, over a Unix socket in a private folder. `relay` does the rest.
"""

import contextlib
import functools
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from multiprocessing.connection import Client, Connection
from typing import Any

from conformance.findings import Failure, Refusal
from conformance.ranks.meeting import Meeting
from conformance.ranks.quota import Quota
from conformance.ranks.worker import Worker

LAUNCH = "launch"
_POLL_SECONDS = 0.002


@dataclass(frozen=True)
class Cluster:
    """`shares_files`: all nodes have one folder for temporary files."""

    address: str
    world_size: int
    nodes: int
    device_type: str
    backend: str
    shares_files: bool

    def launch_ranks(self, count: int, quota: Quota) -> tuple[list[Worker], Meeting]:
        if count > self.world_size:
            raise Refusal(f"the mesh needs {count} ranks, and torchrun started {self.world_size}")
        relay = _connection(self.address)
        workers: list[Worker] = [_RemoteWorker(relay, seat, quota) for seat in range(count)]
        return workers, Meeting(uuid.uuid4().hex, True, self.device_type, self.backend)

    def wait(self, workers: Sequence[Worker], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and not any(worker.has_reply() for worker in workers):
            time.sleep(_POLL_SECONDS)


@functools.cache
def _connection(address: str) -> Connection:
    return Client(address, "AF_UNIX")


class _RemoteWorker(Worker):
    """Each method runs on the real `Worker`, in torchrun's process number `seat`."""

    def __init__(self, relay: Connection, seat: int, quota: Quota) -> None:
        self._relay, self._seat = relay, seat
        self.files = self._relayed(None, LAUNCH, (quota,))

    def send(self, request: bytes) -> None:
        self._ask("send", request)

    def has_reply(self) -> bool:
        return self._ask("has_reply")

    def receive_bytes(self) -> bytes:
        return self._ask("receive_bytes")

    def read(self, kind: str) -> bytes:
        return self._ask("read", kind)

    def journal_size(self) -> int:
        return self._ask("journal_size")

    def clear_journal(self) -> None:
        self._ask("clear_journal")

    def signal(self, number: int) -> None:
        self._ask("signal", number)

    def new_output(self) -> str:
        with contextlib.suppress(Failure):  # a lost node has failed the case already
            return self._ask("new_output")
        return ""

    def close(self) -> None:
        with contextlib.suppress(Failure):
            self._ask("close")

    def _ask(self, method: str, *args: Any) -> Any:
        return self._relayed(self.files, method, args)

    def _relayed(self, *request: Any) -> Any:
        self._relay.send((self._seat, request))
        value, problem = self._relay.recv()
        if problem:
            message = f"torchrun's process {self._seat} is out of reach: {problem}"
            raise Failure("crash", "torchrun", [self._seat], message)
        return value
