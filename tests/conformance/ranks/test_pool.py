import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from conformance.findings import Failure, Refusal
from conformance.ranks.launcher import Server
from conformance.ranks.pool import RankPool


@pytest.fixture
def pool(launcher):
    pool = RankPool(launcher, 3, timeout=2)
    yield pool
    pool.close()


def sum_of_ranks():
    total = torch.tensor(dist.get_rank())
    dist.all_reduce(total)
    return total.item()


def on_rank_1(mishap):
    if dist.get_rank() == 1:
        mishap()
    return sum_of_ranks()


def raises():
    raise KeyError("planted")


def exits():
    sys.exit(3)


def vanishes():
    os._exit(7)


def is_killed():
    os.kill(os.getpid(), signal.SIGKILL)


def aborts():
    os.abort()


def sleeps():
    time.sleep(600)


def refuses():
    raise Refusal("not today")


def test_ranks_stay_warm_with_one_thread_each(pool):
    assert pool.run(sum_of_ranks) == [3, 3, 3]
    assert pool.run(os.getpid) == pool.run(os.getpid)
    assert pool.run(torch.get_num_threads) == [1, 1, 1]


@pytest.mark.parametrize(
    ("mishap", "kind", "says"),
    [
        (raises, "crash", "rank 1 raised KeyError: 'planted'"),
        (exits, "crash", "rank 1 raised SystemExit: 3"),
        (vanishes, "crash", "rank 1 exited with code 7"),
        (is_killed, "crash", "rank 1 was ended by SIGKILL"),
        (aborts, "crash", "rank 1 was ended by SIGABRT at .* in aborts"),
        (sleeps, "hang", "(?s)rank 1 never joined.*all_reduce.*rank 1 is still running at .* in sleeps"),
    ],
)
def test_the_rank_at_fault_is_named_and_the_pool_recovers(pool, mishap, kind, says):
    before = pool.run(os.getpid)
    with pytest.raises(Failure, match=says) as caught:
        pool.run(on_rank_1, mishap)
    assert (caught.value.finding.kind, caught.value.finding.ranks) == (kind, (1,))
    assert pool.run(sum_of_ranks) == [3, 3, 3]
    time.sleep(0.2)
    assert not any(Path(f"/proc/{pid}").exists() for pid in before)


def test_a_refusal_reaches_the_caller(pool):
    with pytest.raises(Refusal, match="not today"):
        pool.run(refuses)


def unlike_collectives():
    if dist.get_rank() == 0:
        dist.broadcast(torch.ones(4), src=1)
    else:
        dist.all_reduce(torch.ones(4))


def unlike_sizes():
    dist.all_reduce(torch.ones(3 if dist.get_rank() else 300))


@pytest.mark.parametrize("program", [unlike_collectives, unlike_sizes])
def test_unlike_calls_are_shown_side_by_side(pool, program):
    with pytest.raises(Failure, match=r"(?s)different collective calls.*rank 0: .*ranks 1 and 2: all_reduce"):
        pool.run(program)


def leaves_a_collective_behind():
    if dist.get_rank() == 0:
        dist.all_reduce(torch.ones(1), async_op=True)


def test_an_unanswered_collective_does_not_reach_the_next_call(pool):
    with pytest.raises(Failure, match="ranks 1 and 2 never joined"):
        pool.run(leaves_a_collective_behind)
    assert pool.run(sum_of_ranks) == [3, 3, 3]


def waits_in_a_subgroup():
    pair = dist.new_group([0, 2])
    if dist.get_rank() == 0:
        dist.barrier(pair)


def test_the_timeout_holds_in_groups_that_a_port_makes(pool):
    with pytest.raises(Failure, match="rank 2 never joined"):
        pool.run(waits_in_a_subgroup)


def test_work_longer_than_the_timeout_is_no_hang_while_nobody_waits(pool):
    assert pool.run(time.sleep, 3) == [None] * 3


def test_ranks_that_all_stall_are_given_up(pool):
    with pytest.raises(Failure, match="in sleeps"):
        pool.run(sleeps, timeout=0.3)


def parses_nothing():
    json.loads("")


def waits_for_nothing():
    threading.Event().wait()


@pytest.mark.parametrize("program", [parses_nothing, waits_for_nothing])
def test_a_fault_within_pythons_library_is_located_at_its_caller(pool, program):
    with pytest.raises(Failure) as raised:
        pool.run(program, timeout=0.5)
    assert raised.value.finding.where == f"{__file__}:{program.__code__.co_firstlineno + 1}"


def test_only_the_end_of_a_flood_of_output_is_kept(pool):
    pool.run(print, "x" * 3_000_000 + "the end")
    output = pool.new_output()
    assert output.count("the end") == 3
    assert len(output) < 30_000
    assert pool.new_output() == ""


def test_spawned_ranks_work_like_forked_ones():
    server = Server([], fork=False)
    try:
        assert RankPool(server.launcher, 2, timeout=60).run(sum_of_ranks) == [1, 1]
    finally:
        server.close()


def collectives_on_short_lived_tensors():
    for _ in range(400):
        dist.all_reduce(torch.ones(3), async_op=True)
        dist.broadcast(torch.ones(3), 0)
    dist.barrier()


def test_the_journal_does_not_deadlock_with_gloo_freeing_tensors(pool):
    assert pool.run(collectives_on_short_lived_tensors) == [None] * 3


@torch.inference_mode()
def mismatch_in_inference_mode():
    dist.barrier() if dist.get_rank() else dist.all_reduce(torch.ones(1), async_op=True)


def test_collectives_are_seen_in_inference_mode(pool):
    with pytest.raises(Failure, match="different collective calls"):
        pool.run(mismatch_in_inference_mode)


def sums_and_socket_threads(groups):
    sums = []
    for first in range(groups):
        members = [first % 3, (first + 1) % 3]
        group, total = dist.new_group(members), torch.tensor(dist.get_rank())
        if dist.get_rank() in members:
            dist.all_reduce(total, group=group)
            sums.append(total.item())
    names = [path.read_text().strip() for path in Path("/proc/self/task").glob("*/comm")]
    return sums, names.count("gloo_tcp_loop")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_all_groups_of_a_rank_share_one_socket_thread(pool):
    assert pool.run(sums_and_socket_threads, 6) == [([1, 2] * 2, 1), ([1, 3] * 2, 1), ([3, 2] * 2, 1)]


def outlives_a_destroyed_group():
    dist.destroy_process_group(dist.new_group())
    return sum_of_ranks()


def test_a_destroyed_group_leaves_the_socket_thread_to_the_others(pool):
    assert pool.run(outlives_a_destroyed_group) == [3, 3, 3]


def waits_for(path):
    while not path.exists():
        time.sleep(0.01)
    return sum_of_ranks()


def test_the_owner_works_while_the_ranks_do_and_its_time_is_no_hang(pool, tmp_path):
    def slowly_touch():
        time.sleep(2.5)  # longer than the pool's timeout
        (tmp_path / "go").touch()

    assert pool.run(waits_for, tmp_path / "go", meanwhile=slowly_touch) == [3, 3, 3]


def test_the_owners_error_leaves_no_reply_for_the_next_call(pool):
    with pytest.raises(KeyError, match="planted"):
        pool.run(dist.get_rank, meanwhile=raises)
    assert pool.run(sum_of_ranks) == [3, 3, 3]
