"""Limits how long a worker computes at a stretch. Its waits for ranks don't count.

The system ends the process, so that the limit holds inside a call that never returns to Python.
"""

import contextlib
import faulthandler
import functools
import signal
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

SIGNAL = signal.SIGALRM
# Three years. Timers overflow on what a user may give for "no limit".
LONGEST_SECONDS = 1e8


@dataclass
class _Clock:
    record: Path | None = None
    seconds: float = 0


_clock = _Clock()


def set_up(stack_fd: int, record: Path) -> None:
    """`record` tells the worker's owner which limit was in force."""
    _clock.record = record
    signal.signal(SIGNAL, signal.SIG_DFL)
    faulthandler.register(SIGNAL, stack_fd, chain=True)


@contextlib.contextmanager
def limit(seconds: float) -> Iterator[None]:
    """0 is no limit. Afterwards, the one from before starts anew."""
    earlier = _clock.seconds
    _start(seconds)
    try:
        yield
    finally:
        _start(earlier)


def paused() -> contextlib.AbstractContextManager[None]:
    return limit(0)


def _start(seconds: float) -> None:
    if _clock.record is None:  # no worker, so the timer is someone else's
        return
    _clock.seconds = seconds
    signal.setitimer(signal.ITIMER_REAL, 0)
    if seconds:
        _record(_clock.record, seconds)
        signal.setitimer(signal.ITIMER_REAL, min(seconds, LONGEST_SECONDS))


@functools.lru_cache(maxsize=1)
def _record(path: Path, seconds: float) -> None:
    """Cached, since the limit starts anew after every call to the ranks."""
    path.write_text(f"{seconds:g}")
