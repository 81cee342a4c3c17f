"""One fork server for the tests' runs of the plugin, so that each doesn't import torch again.

As `-p tests.warm_server` in such a run, it takes the place of the run's own server. Judges and ranks are new
processes all the same.
"""

import atexit
import functools
import os
import sys
from dataclasses import dataclass
from pathlib import Path

from conformance.judge import process
from conformance.ranks.launcher import Launcher, Server
from conformance.ranks.quota import UNLIMITED

_VARIABLE = "WARM_SERVER"


@functools.cache
def shared_server():
    server = Server(process.PRELOAD)
    atexit.register(server.close)
    return server


def lend(variables):
    """The arguments of `subprocess.run` with which the pytest that it starts takes the shared server."""
    added = {
        _VARIABLE: _address(),
        "PYTEST_PLUGINS": __name__,
        "PYTHONPATH": str(Path(__file__).parents[1]),
    }
    return {"env": variables | added, "pass_fds": [shared_server().launcher.requests_fd]}


def _address():
    return f"{shared_server().launcher.requests_fd} {shared_server().launcher.folder}"


def _move_to(folder, path):
    os.chdir(folder)
    sys.path[:] = path


@dataclass(frozen=True)
class RunsLauncher(Launcher):
    """Its workers have the run's folder and import path, as if the run had started their server."""

    cwd: str
    path: tuple[str, ...]

    def launch(self, quota=UNLIMITED):
        worker = super().launch(quota)
        worker.call(_move_to, self.cwd, self.path)
        return worker


class BorrowedServer:
    def __init__(self, preload, variables):
        descriptor, folder = (os.environ.get(_VARIABLE) or _address()).split(" ", 1)
        self.launcher = RunsLauncher(int(descriptor), Path(folder), str(Path.cwd()), tuple(sys.path))

    def log(self):
        return ""

    def close(self):
        pass


def pytest_load_initial_conftests():
    process.Server = BorrowedServer
