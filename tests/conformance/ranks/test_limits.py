"""Ranks that take too much, end oddly or leave things behind."""

import _thread
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from conformance.findings import Failure
from conformance.plan.limits import GIB, MIB
from conformance.ranks import own_time
from conformance.ranks.pool import RankPool
from conformance.ranks.quota import Quota
from conformance.ranks.worker import Returned
from tests.processes import wait_until


@pytest.fixture(scope="module")
def pool(launcher):
    with closing(RankPool(launcher, 2, timeout=20, quota=Quota(GIB * 3 // 4, MIB))) as pool:
        yield pool


def on_rank_1(mishap):
    if dist.get_rank() == 1:
        mishap()
        time.sleep(600)


def hoards():
    hoard = []
    for _ in range(80):
        hoard.append(torch.ones(10 * MIB, dtype=torch.uint8))
    time.sleep(600)


def floods():
    print("x" * 2 * MIB)


def has_a_child_that_floods():
    subprocess.run(
        [sys.executable, "-c", "import time\nfor _ in range(9000): print('x' * 99999); time.sleep(.01)"]
    )


@pytest.mark.parametrize(
    ("mishap", "says"),
    [
        (hoards, r"used more than 0.75 GiB of memory \(--hp-rank-memory .* in hoards"),
        (floods, r"wrote more than 1 MiB of output \(--hp-rank-output"),
        (has_a_child_that_floods, "wrote more than 1 MiB of output"),
    ],
)
def test_a_rank_over_its_quota_is_stopped_and_told_the_limit(pool, launcher, mishap, says):
    with pytest.raises(Failure, match=f"rank 1 {says}") as caught:
        pool.run(on_rank_1, mishap)
    assert caught.value.finding.ranks == (1,)
    time.sleep(0.2)
    assert max(log.stat().st_size for log in launcher.folder.glob("*.log")) < MIB


def meets_for_ever():
    while True:
        dist.barrier()


def test_the_journal_has_a_quota_too(launcher):
    with pytest.raises(Failure, match="MiB of records of collectives"):
        RankPool(launcher, 2, timeout=20, quota=Quota(output=MIB // 16)).run(meets_for_ever)


def reserves_without_using():
    reserved = torch.empty(2 * GIB, dtype=torch.uint8)
    time.sleep(0.3)
    return len(reserved)


def test_address_space_and_the_output_of_earlier_cases_do_not_count(pool):
    for _ in range(3):
        pool.run(print, "x" * (MIB // 2))
        pool.new_output()
    assert pool.run(reserves_without_using) == [2 * GIB] * 2


def gets_a_real_time_signal():
    os.kill(os.getpid(), signal.SIGRTMIN + 1)


@pytest.mark.skipif(not hasattr(signal, "SIGRTMIN"), reason="there are no real-time signals")
def test_a_signal_without_a_name_is_the_ranks_death(pool):
    with pytest.raises(Failure, match=f"rank 1 was ended by signal {signal.SIGRTMIN + 1}"):
        pool.run(on_rank_1, gets_a_real_time_signal)


class Unreadable:
    def __reduce__(self):
        return int, ("no number",)


def test_a_result_that_cannot_be_read_is_the_ranks_fault(pool):
    with pytest.raises(Failure, match=r"what rank \d returned can't be read"):
        pool.run(Unreadable)


def sums_on_a_bare_thread():
    total = torch.ones(1)
    _thread.start_new_thread(dist.group.WORLD.allreduce, ([total],))
    wait_until(lambda: total.item() == 2, 10)


def test_a_collective_is_recorded_on_a_thread_with_no_python_caller(pool):
    pool.run(sums_on_a_bare_thread)
    assert [call.op for (call,) in pool.journals()] == ["all_reduce"] * 2


def test_a_ranks_temporary_files_lie_in_the_servers_folder(pool, launcher):
    assert {Path(folder).parent for folder in pool.run(tempfile.mkdtemp)} == {launcher.folder}


def waits_for_slow_ranks(launcher):
    with own_time.limit(1), closing(RankPool(launcher, 1, timeout=1e300)) as pool:
        return pool.run(time.sleep, 1.5)


def is_stuck_beside_the_ranks(launcher):
    with own_time.limit(0.5):
        # This never returns to Python, where a handler could run.
        RankPool(launcher, 1, timeout=20).run(os.getpid, meanwhile=lambda: sum(range(10**15)))


def test_only_a_workers_own_time_is_limited(launcher):
    with closing(launcher.launch()) as worker:
        assert worker.call(waits_for_slow_ranks, launcher) == Returned([None])
        died = worker.call(is_stuck_beside_the_ranks, launcher)
    assert (died.how, died.overran) == ("gave no result in 0.5 s", True)
