"""The fork server: imports once, computes nothing, and starts a worker for each request."""

import contextlib
import gc
import importlib
import json
import os
import select
import shutil
import signal
import socket
import sys
import time
import traceback
from pathlib import Path

from conformance.ranks.measuring import save_coverage
from conformance.ranks.quota import Quota, Watched
from conformance.ranks.worker import WorkerFiles, serve

_REAP_EVERY_SECONDS = 0.05
_MEASURE_EVERY_SECONDS = 0.1


def _fork_worker(connection_fd: int, files: WorkerFiles, served: socket.socket) -> int:
    if pid := os.fork():
        return pid
    try:
        served.close()
        serve(connection_fd, files)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _spawn_worker(connection_fd: int, files: WorkerFiles, requests_fd: int) -> int:
    for inherited in (connection_fd, requests_fd):
        os.set_inheritable(inherited, True)
    command = [sys.executable, "-P", "-m", "conformance.ranks.worker", str(connection_fd), str(files.stem)]
    return os.posix_spawn(sys.executable, command, os.environ)


def _record_exits(running: dict[int, Watched]) -> None:
    for pid in list(running):
        reaped, status = os.waitpid(pid, os.WNOHANG)
        if reaped:
            running.pop(pid).files.record_exit(os.waitstatus_to_exitcode(status))


def run(served_fd: int, requests_fd: int, folder: str, preload: list[str], fork: bool) -> None:
    # A collection in a worker would touch, and so copy, every page of what is imported here.
    gc.disable()
    for module in preload if fork else ():
        importlib.import_module(module)
    save_coverage()  # or each worker would save the imports again
    gc.freeze()
    gc.enable()
    running: dict[int, Watched] = {}
    try:
        _serve(socket.socket(fileno=served_fd), requests_fd, Path(folder), fork, running)
    except Exception:  # such as that the folder has gone with its owner
        traceback.print_exc()
    for pid in running:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
    with contextlib.suppress(Exception):  # coverage's folder may have gone too
        save_coverage()
    # An owner that is still there wants the log. Otherwise workers may have written after its end.
    if select.select([sys.stdin], [], [], 0)[0]:
        shutil.rmtree(folder, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


def _serve(
    served: socket.socket, requests_fd: int, folder: Path, fork: bool, running: dict[int, Watched]
) -> None:
    """Until the owner is gone without a word."""
    measured_at = 0.0
    while True:
        ready, _, _ = select.select([sys.stdin, served], [], [], _REAP_EVERY_SECONDS)
        if sys.stdin in ready:
            return
        if ready:
            request, (connection_fd,), _, _ = socket.recv_fds(served, 1024, 1)
            name, quota = json.loads(request)
            files = WorkerFiles(folder / name)
            if fork:
                pid = _fork_worker(connection_fd, files, served)
            else:
                pid = _spawn_worker(connection_fd, files, requests_fd)
            os.close(connection_fd)
            running[pid] = Watched(pid, files, Quota(*quota))
            save_coverage()
        _record_exits(running)
        if time.monotonic() - measured_at > _MEASURE_EVERY_SECONDS:
            for watched in running.values():
                watched.stop_if_over_quota()
            measured_at = time.monotonic()


if __name__ == "__main__":
    run(**json.loads(sys.argv[1]))
