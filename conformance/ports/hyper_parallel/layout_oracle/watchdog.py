"""Ends a call that computes for too long. It counts CPU time, so a busy machine doesn't set it off."""

import contextlib
import signal
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

import torch.distributed as dist

from conformance.findings import Failure


class _Overrun(BaseException):
    """Torch would catch an Exception and try something else."""


@contextlib.contextmanager
def cpu_limit(seconds: float) -> Iterator[None]:
    """On a rank. The failure also replaces the ranks, whose caches may be half written."""
    earlier = signal.signal(signal.SIGPROF, _interrupt)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    except _Overrun as overrun:
        message = f"no answer after {seconds:g} s of CPU time, in {overrun}"
        raise Failure("hang", str(overrun), [dist.get_rank()], message) from None
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, earlier)


def _interrupt(number: int, frame: FrameType | None) -> None:
    stack = traceback.extract_stack(frame)
    in_dtensor = [each for each in stack if "distributed/tensor" in Path(each.filename).as_posix()]
    innermost = (in_dtensor or stack)[-1]
    raise _Overrun(f"{innermost.name} of {Path(innermost.filename).name}")
