"""One process that runs the functions sent to it, and its owner's handle on it. Free of torch."""

import contextlib
import copyreg
import faulthandler
import io
import os
import pickle
import signal
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from conformance.findings import Failure, Refusal, Skip
from conformance.ranks import current_module, own_time
from conformance.ranks.measuring import save_coverage

# Cheaper ways to pickle some types, for messages only.
REDUCERS: dict[type, Callable[[Any], Any]] = {}
_OUTPUT_LIMIT_BYTES = 8000
_SUMMARY_LIMIT = 8000
_HARNESS_FOLDER = str(Path(__file__).parents[1])


@dataclass(frozen=True)
class WorkerFiles:
    """What outlives a worker."""

    stem: Path

    def path(self, kind: str) -> Path:
        return self.stem.with_suffix(f".{kind}")

    def record_exit(self, code: int) -> None:
        self.path("exiting").write_text(str(code))
        self.path("exiting").rename(self.path("exit"))


@dataclass(frozen=True)
class Returned:
    value: Any


@dataclass(frozen=True)
class Raised:
    """`verdict` is the exception itself when it is one of the harness's own."""

    at: float
    summary: str
    frames: traceback.StackSummary
    verdict: Failure | Refusal | Skip | None
    place: current_module.Place
    error_types: tuple[str, ...]


@dataclass(frozen=True)
class Died:
    """`overran`: it computed for longer than `own_time` allowed."""

    how: str
    overran: bool = False
    signal: int = 0


Reply = Returned | Raised | Died


class Worker:
    def __init__(self, connection: Connection, files: WorkerFiles) -> None:
        self.connection = connection
        self.files = files

    def send(self, request: bytes) -> None:
        # A dead worker shows in `receive`.
        with contextlib.suppress(ConnectionError):
            self.connection.send_bytes(request)

    def has_reply(self) -> bool:
        # The worker's own children can keep its connection open after its death.
        return self.connection.poll() or self.files.path("exit").exists()

    def receive(self) -> Reply:
        return pickle.loads(self.receive_bytes())

    def receive_bytes(self) -> bytes:
        with contextlib.suppress(EOFError, OSError):
            while not self.has_reply():
                self.connection.poll(0.2)
            if self.connection.poll():
                return self.connection.recv_bytes()
        return pickle.dumps(self._death())

    def call(self, function: Callable[..., Any], *args: Any) -> Reply:
        self.send(encode_request(function, args))
        return self.receive()

    def read(self, kind: str) -> bytes:
        return path.read_bytes() if (path := self.files.path(kind)).exists() else b""

    def journal_size(self) -> int:
        return self.files.path("calls").stat().st_size

    def clear_journal(self) -> None:
        if not (journal := self.files.path("calls")).exists() or self.journal_size():
            journal.write_bytes(b"")

    def new_output(self) -> str:
        """The end of what the worker has printed since the last call. Empties its log, and so its quota."""
        with contextlib.suppress(FileNotFoundError), self.files.path("log").open("r+b") as log:
            left_out = log.seek(max(0, log.seek(0, os.SEEK_END) - _OUTPUT_LIMIT_BYTES))
            notice = f"[{left_out:,} bytes of output left out]\n" if left_out else ""
            if end := log.read(_OUTPUT_LIMIT_BYTES):
                log.truncate(0)
            return notice + end.decode(errors="replace")
        return ""

    def signal(self, number: int) -> None:
        if not self.files.path("exit").exists():
            with contextlib.suppress(FileNotFoundError, ValueError, ProcessLookupError):
                os.kill(int(self.files.path("pid").read_text()), number)

    def close(self) -> None:
        self.signal(signal.SIGKILL)
        self.connection.close()

    def _death(self) -> Died:
        deadline = time.monotonic() + 2
        while not self.files.path("exit").exists():
            if time.monotonic() > deadline:
                return Died("is gone")
            time.sleep(0.01)
        code = int(self.files.path("exit").read_text())
        if excess := self.read("excess"):
            return Died(f"{excess.decode()} and was stopped")
        if code == -own_time.SIGNAL and (seconds := self.read("seconds")):
            return Died(f"gave no result in {seconds.decode()} s", overran=True)
        if code >= 0:
            return Died(f"exited with code {code}")
        # Most real-time signals have no name.
        names = {each.value: each.name for each in signal.Signals}
        return Died(f"was ended by {names.get(-code, f'signal {-code}')}", signal=-code)


def encode_request(function: Callable[..., Any], args: tuple[Any, ...]) -> bytes:
    # Plain pickle: the connection's own would move tensors to shared memory.
    return _encoded((function, args))


def _encoded(message: Any) -> bytes:
    pickler = pickle.Pickler(written := io.BytesIO(), protocol=5)
    pickler.dispatch_table = copyreg.dispatch_table | REDUCERS
    pickler.dump(message)
    return written.getvalue()


def is_harness_file(filename: str) -> bool:
    return filename.startswith(_HARNESS_FOLDER + os.sep)


def _answer(request: bytes) -> bytes:
    try:
        function, args = pickle.loads(request)
        return _encoded(Returned(function(*args)))
    except BaseException as error:  # a port may call sys.exit
        raised_at = time.time()  # the one clock that nodes have in common
        verdict = error if isinstance(error, Failure | Refusal | Skip) else None
        if verdict is None:
            traceback.print_exc()
        summary = "".join(traceback.format_exception_only(error)).strip()[:_SUMMARY_LIMIT]
        # Made anew, since from Python 3.13 on they hold code objects, which don't pickle.
        frames = traceback.StackSummary.from_list(
            [
                (at.filename, at.lineno or 0, at.name, at.line)
                for at in traceback.extract_tb(error.__traceback__)
            ]
        )
        types = tuple(kind.__name__ for kind in type(error).__mro__)
        return pickle.dumps(Raised(raised_at, summary, frames, verdict, current_module.current(), types))


def serve(connection_fd: int, files: WorkerFiles) -> None:
    """The worker's life. It ends when its owner hangs up."""
    files.path("pid").write_text(str(os.getpid()))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    log = os.open(files.path("log"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    stack = os.open(files.path("stack"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    faulthandler.enable(stack)
    faulthandler.register(signal.SIGUSR1, stack)
    own_time.set_up(stack, files.path("seconds"))
    connection = Connection(connection_fd)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            reply = _answer(connection.recv_bytes())
            save_coverage()  # first, since an owner that has its reply may end this process
            connection.send_bytes(reply)
            del reply  # which may hold a model's gradients
    os._exit(0)


if __name__ == "__main__":
    # Under its real name, so that the replies' classes can be unpickled.
    from conformance.ranks import worker

    worker.serve(int(sys.argv[1]), worker.WorkerFiles(Path(sys.argv[2])))
