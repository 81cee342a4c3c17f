"""The memory and the disk that a worker may use. The server watches, since a worker may be stuck.

Not `setrlimit`: CUDA reserves far more address space than it uses, and macOS doesn't enforce it.
"""

import contextlib
import signal
import time
from typing import NamedTuple

import psutil

from conformance.plan.limits import GIB, MIB
from conformance.ranks.worker import WorkerFiles

_DUMP_SECONDS = 0.05
_WRITTEN = {"log": "output", "calls": "records of collectives"}


class Quota(NamedTuple):
    """In bytes. None is no limit."""

    memory: int | None = None
    output: int | None = None


UNLIMITED = Quota()


class Watched:
    def __init__(self, pid: int, files: WorkerFiles, quota: Quota) -> None:
        self.files = files
        self._process, self._quota = psutil.Process(pid), quota
        self._written = {files.path(kind): what for kind, what in _WRITTEN.items()}

    def stop_if_over_quota(self) -> None:
        # It may have ended, or a sandbox may hide it.
        with contextlib.suppress(psutil.Error):
            if excess := self._excess():
                self.files.path("excess").write_text(excess)
                self._process.send_signal(signal.SIGUSR1)  # for its stack
                time.sleep(_DUMP_SECONDS)
                # Its children write to the same log.
                for process in [*self._process.children(recursive=True), self._process]:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.kill()

    def _excess(self) -> str | None:
        memory, output = self._quota
        if memory is not None:
            used = self._process.memory_info()
            # Linux tells mapped files apart, such as a checkpoint or CUDA's libraries.
            if used.rss - getattr(used, "shared", 0) > memory:
                return f"used more than {memory / GIB:g} GiB of memory (--hp-rank-memory raises the limit)"
        for path, what in self._written.items():
            with contextlib.suppress(FileNotFoundError):
                if output is not None and path.stat().st_size > output:
                    return (
                        f"wrote more than {output / MIB:g} MiB of {what} (--hp-rank-output raises the limit)"
                    )
        return None
