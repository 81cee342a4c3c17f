"""Turns a rank's exception, death or silence into a finding that names the rank that went wrong first."""

import re
import signal
import time
import traceback

from conformance.findings import Failure, RankDied, RankRaised, name_ranks
from conformance.ranks.frames import is_torchs_or_pythons
from conformance.ranks.journal import Disagreement, read_journal
from conformance.ranks.worker import Died, Raised, Reply, Worker, is_harness_file

_DUMPED_FRAME = re.compile(r'File "(.+)", line (\d+) in (.+)')
_FRAMES_SHOWN = 4


def explain_errors(
    workers: list[Worker], replies: dict[int, Reply], disagreement: Disagreement | None
) -> Exception:
    dead = {rank: reply for rank, reply in replies.items() if isinstance(reply, Died)}
    raised = {rank: reply for rank, reply in replies.items() if isinstance(reply, Raised)}
    mismatch = disagreement if disagreement and disagreement.certain else None
    if dead:  # the others' exceptions are about the broken connection
        return _explain_deaths(workers, dead, mismatch)
    first = min(raised.values(), key=lambda reply: (reply.verdict is not None, reply.at))
    if first.verdict:
        return first.verdict
    ranks = [rank for rank, reply in raised.items() if reply.summary == first.summary]
    frames = _own_frames(list(first.frames)) or list(first.frames)
    lines = [f"{name_ranks(ranks)} raised {first.summary}", *map(_quote, frames[-_FRAMES_SHOWN:])]
    if first.place.name:
        lines.insert(1, str(first.place).strip())
    if mismatch:
        failure = RankRaised("crash", mismatch.where, ranks, "\n".join([*lines, mismatch.message]))
    else:
        failure = RankRaised("crash", first.place.name or _innermost(frames), ranks, "\n".join(lines))
    failure.error_types = first.error_types
    return failure


def _explain_deaths(workers: list[Worker], dead: dict[int, Died], mismatch: Disagreement | None) -> Failure:
    stacks = {rank: _dumped_stack(workers[rank]) for rank in dead}
    lines = [f"rank {rank} {reply.how}{_at(stacks[rank])}" for rank, reply in dead.items()]
    if mismatch:
        failure = RankDied("crash", mismatch.where, mismatch.ranks, "\n".join([mismatch.message, *lines]))
    else:
        last = read_journal(workers[min(dead)])[-1:]
        lines += [f"its last collective: {call}" for call in last]
        where = _innermost(stacks[min(dead)]) or name_ranks(dead)
        died_in_it = last and last[0].caller == where
        failure = RankDied("crash", (died_in_it and last[0].place.name) or where, dead, "\n".join(lines))
    failure.signals = tuple(reply.signal for reply in dead.values())
    return failure


def explain_hang(
    workers: list[Worker], busy: list[int], disagreement: Disagreement | None, seconds: float
) -> Failure:
    for rank in busy:
        workers[rank].signal(signal.SIGUSR1)
    time.sleep(0.2)
    stacks = {rank: _dumped_stack(workers[rank]) for rank in busy}
    lines = [
        f"rank {rank} is still running{_at(stacks[rank])}" if rank in busy else f"rank {rank} had finished"
        for rank in range(len(workers))
    ]
    headline = f"gave up after {seconds:.0f} s"
    if disagreement:
        message = "\n".join([disagreement.message, *lines, headline])
        return Failure("hang", disagreement.where, disagreement.ranks, message)
    last = {rank: call for rank in busy for call in read_journal(workers[rank])[-1:]}
    waiting = {rank: call for rank, call in last.items() if call.caller == _innermost(stacks[rank])}
    lines += [f"rank {rank} waits in {call}" for rank, call in waiting.items()]
    where = next((call.place.name for call in waiting.values()), "")
    where = where or _innermost(stacks[busy[0]]) or name_ranks(busy)
    return Failure("hang", where, busy, "\n".join([headline, *lines]))


def stopped_at(worker: Worker) -> str:
    """' at FILE:LINE in FUNCTION', or nothing if the worker left no stack."""
    return _at(_dumped_stack(worker))


def _dumped_stack(worker: Worker) -> list[traceback.FrameSummary]:
    """The main thread's frames, outermost first. faulthandler writes that thread last."""
    dump = worker.read("stack").decode(errors="replace")
    found = _DUMPED_FRAME.findall(dump.rpartition("most recent call first")[2])
    return _own_frames([traceback.FrameSummary(file, int(line), name) for file, line, name in found[::-1]])


def _own_frames(frames: list[traceback.FrameSummary]) -> list[traceback.FrameSummary]:
    """Those of the port and the model."""
    return [
        frame
        for frame in frames
        if not is_harness_file(frame.filename) and not is_torchs_or_pythons(frame.filename)
    ]


def _innermost(frames: list[traceback.FrameSummary]) -> str:
    return f"{frames[-1].filename}:{frames[-1].lineno}" if frames else ""


def _at(frames: list[traceback.FrameSummary]) -> str:
    return f" at {_innermost(frames)} in {frames[-1].name}" if frames else ""


def _quote(frame: traceback.FrameSummary) -> str:
    return f"  {frame.filename}:{frame.lineno} in {frame.name}: {frame.line}"
