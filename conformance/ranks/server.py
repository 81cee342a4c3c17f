"""The fork server: imports once, computes nothing, and starts a worker for each request."""

import gc
import importlib
import json
import os
import select
import shutil
import signal
import socket
import sys
import traceback
from pathlib import Path

from conformance.ranks.measuring import save_coverage
from conformance.ranks.worker import WorkerFiles, serve

_REAP_EVERY_SECONDS = 0.05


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


def _record_exits(running: dict[int, WorkerFiles]) -> None:
    for pid in list(running):
        reaped, status = os.waitpid(pid, os.WNOHANG)
        if reaped:
            running.pop(pid).record_exit(os.waitstatus_to_exitcode(status))


def run(served_fd: int, requests_fd: int, folder: str, preload: list[str], fork: bool) -> None:
    # A collection in a worker would touch, and so copy, every page of what is imported here.
    gc.disable()
    for module in preload if fork else ():
        importlib.import_module(module)
    save_coverage()  # or each worker would save the imports again
    gc.freeze()
    gc.enable()
    served = socket.socket(fileno=served_fd)
    running: dict[int, WorkerFiles] = {}
    while True:
        ready, _, _ = select.select([sys.stdin, served], [], [], _REAP_EVERY_SECONDS)
        if sys.stdin in ready:
            break
        if ready:
            name, (connection_fd,), _, _ = socket.recv_fds(served, 64, 1)
            files = WorkerFiles(Path(folder, name.decode()))
            if fork:
                pid = _fork_worker(connection_fd, files, served)
            else:
                pid = _spawn_worker(connection_fd, files, requests_fd)
            os.close(connection_fd)
            running[pid] = files
            save_coverage()
        _record_exits(running)
    # The owner is gone without a word.
    for pid in running:
        os.kill(pid, signal.SIGKILL)
    save_coverage()
    shutil.rmtree(folder, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    run(**json.loads(sys.argv[1]))
