import pytest

from hyper_parallel.core.devices import backend_for, choose_device_index, choose_device_type

GLOO, NCCL = {"cpu": "gloo", "cuda": "gloo"}, {"cuda": "nccl"}


@pytest.mark.parametrize(
    ("asked", "accelerator", "backends", "expected"),
    [
        (None, None, {}, "cpu"),
        (None, "mps", {}, "cpu"),
        (None, "mps", GLOO, "cpu"),
        (None, "cuda", {}, "cuda"),
        (None, "cuda", NCCL, "cuda"),
        (None, "cuda", GLOO | NCCL, "cuda"),
        (None, "cuda", GLOO, "cpu"),
        (None, "cuda", {"cpu": "gloo"}, "cpu"),
        ("cpu", "cuda", {}, "cpu"),
    ],
)
def test_the_device_type_follows_the_machine_and_the_group(asked, accelerator, backends, expected):
    assert choose_device_type(asked, accelerator, backends) == expected


@pytest.mark.parametrize(
    ("asked", "accelerator", "backends", "message"),
    [
        ("cuda", None, {}, "device_type='cuda'"),
        ("mps", "mps", {}, "device_type='mps'"),
        ("cpu", "cuda", NCCL, "no back end for cpu"),
    ],
)
def test_a_device_that_the_ranks_cannot_use_is_refused(asked, accelerator, backends, message):
    with pytest.raises(ValueError, match=message):
        choose_device_type(asked, accelerator, backends)


def test_a_rank_takes_its_own_device_unless_the_user_chose():
    torchrun = {"LOCAL_RANK": "3", "LOCAL_WORLD_SIZE": "4"}
    assert choose_device_index(None, 8, 7, torchrun) == 3
    assert choose_device_index(5, 8, 7, torchrun) == 5
    assert choose_device_index(None, 4, 6, {}) == 2
    assert choose_device_index(None, 1, 7, {"LOCAL_RANK": "3"}) == 0
    with pytest.raises(ValueError, match="4 ranks on a machine with 2 devices"):
        choose_device_index(None, 2, 7, torchrun)


def test_an_accelerators_group_serves_the_cpu_too():
    assert [backend_for(each) for each in ("cpu", "cuda")] == ["gloo", "cpu:gloo,cuda:nccl"]
