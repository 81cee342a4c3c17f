"""The owner's side of the fork server. Free of torch."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import ClassVar

from conformance.ranks.meeting import Meeting
from conformance.ranks.quota import UNLIMITED, Quota
from conformance.ranks.worker import Worker, WorkerFiles
from conformance.scratch import ScratchFolder

_ON_LINUX = sys.platform == "linux"
CAN_FORK = _ON_LINUX
# In an editable install, any folder called conformance on the path would else hide the package.
_OUR_FOLDER = str(Path(__file__).parents[2])
_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "GLOO_SOCKET_IFNAME": "lo" if _ON_LINUX else "lo0",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "PYTHONUNBUFFERED": "1",
}


@dataclass(frozen=True)
class Launcher:
    """Asks the server for workers. Workers inherit `requests_fd`, so they can be handed a launcher too."""

    requests_fd: int
    folder: Path
    shares_files: ClassVar[bool] = True

    def launch(self, quota: Quota = UNLIMITED) -> Worker:
        name = uuid.uuid4().hex
        ours, theirs = socket.socketpair()
        with theirs, socket.socket(fileno=os.dup(self.requests_fd)) as requests:
            socket.send_fds(requests, [json.dumps([name, quota]).encode()], [theirs.fileno()])
        return Worker(Connection(ours.detach()), WorkerFiles(self.folder / name))

    def launch_ranks(self, count: int, quota: Quota) -> tuple[list[Worker], Meeting]:
        workers = [self.launch(quota) for _ in range(count)]
        return workers, Meeting(str(workers[0].files.path("store")))

    def wait(self, workers: Sequence[Worker], seconds: float) -> None:
        """Until one of them may have a reply."""
        wait([worker.connection for worker in workers], seconds)


class Server:
    """Starts the fork server, and ends it with every process that it started."""

    def __init__(
        self,
        preload: Sequence[str],
        *,
        fork: bool = CAN_FORK,
        variables: Mapping[str, str | None] | None = None,
    ) -> None:
        """`variables` go into the environment of the server and its workers. None takes one out."""
        path = os.pathsep.join([*sys.path, _OUR_FOLDER])
        environment = {**os.environ, **_ENVIRONMENT, "PYTHONPATH": path, **(variables or {})}
        self._scratch = ScratchFolder("hp-ranks-")
        folder = self._scratch.path
        # Workers end by SIGKILL, so whatever they and their ports put aside goes with this folder.
        environment["TMPDIR"] = str(folder)
        self._requests, served = socket.socketpair(type=socket.SOCK_DGRAM)
        self.launcher = Launcher(self._requests.fileno(), folder)
        settings = {
            "served_fd": served.fileno(),
            "requests_fd": self._requests.fileno(),
            "folder": str(folder),
            "preload": list(preload),
            "fork": fork,
        }
        with served, (folder / "server.log").open("wb") as log:
            # Nothing is written to stdin. It closes when this process ends, however that happens.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "conformance.ranks.server", json.dumps(settings)],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=[served.fileno(), self._requests.fileno()],
                env={name: value for name, value in environment.items() if value is not None},
                start_new_session=True,
            )

    def log(self) -> str:
        """What the server printed: the reason, if it could not start."""
        return (self.launcher.folder / "server.log").read_text(errors="replace")

    def close(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.communicate()
        self._requests.close()
        self._scratch.close()
