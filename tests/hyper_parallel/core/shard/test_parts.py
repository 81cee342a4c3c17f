"""What may happen to the parts of a pending reduction before they meet."""

import copy
import itertools
import math

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial

from hyper_parallel import strict_layouts
from hyper_parallel.core.shard import LayoutError, layout_of
from tests.hyper_parallel.core.shard.test_dispatcher import REPLICATED, ROWS, mesh, spread

ROUNDS = "pending sum on 'tp', but a cast from .* would round each part; reduce it over 'tp' first"


def one_in_parts(large, dtype, shape=(1, 1)):
    part = -large if dist.get_rank() else large + 1
    return DTensor.from_local(torch.full(shape, part, dtype=dtype), mesh(), [Partial()])


def assert_refused_until_reduced(program, *pending, gives=1):
    with strict_layouts():
        for _ in range(2):  # the second call finds a plan
            with pytest.raises(LayoutError, match=ROUNDS):
                program(*pending)
        reduced = [each.redistribute(placements=[REPLICATED]) for each in pending]
        assert program(*reduced).item() == gives


def autocast_rounds_no_part():
    x, weight = one_in_parts(2**12, torch.float32), spread(torch.ones(1, 1), REPLICATED)
    for tracked in (False, True):
        weight.requires_grad_(tracked)
        with strict_layouts():
            assert (x @ weight).full_tensor().item() == 1
        with torch.autocast("cpu", torch.bfloat16):
            assert_refused_until_reduced(lambda x: x @ weight, x)
            with strict_layouts():
                assert (x * 2).full_tensor().item() == 2
                assert (one_in_parts(2, torch.bfloat16) @ weight).full_tensor().item() == 1


def a_narrower_target_rounds_no_part():
    target, wide = one_in_parts(2, torch.float32), one_in_parts(2**40, torch.float64)
    assert_refused_until_reduced(torch.Tensor.add_, target, wide, gives=2)
    assert target.full_tensor().item() == 1
    with strict_layouts():
        assert target.view_as(wide).full_tensor().item() == 1
        assert wide.add_(target).full_tensor().item() == 2


def no_cast_or_promotion_rounds_a_part():
    ones = spread(torch.ones(1), REPLICATED)
    for program in (torch.Tensor.float, torch.Tensor.double, lambda x: x / 1, lambda x: x * ones):
        assert_refused_until_reduced(program, one_in_parts(2**60, torch.int64))
    for program in (torch.Tensor.float, lambda x: x * ones, lambda x: x.sum(dtype=torch.float32)):
        assert_refused_until_reduced(program, one_in_parts(2**40, torch.float64, shape=()))
    with strict_layouts():
        assert one_in_parts(2**30, torch.int32).double().full_tensor().item() == 1
        assert spread(torch.arange(4), ROWS).amax().float().full_tensor().item() == 3


def a_pending_extreme_keeps_any_rank_s_nan():
    for holder, dtype in itertools.product(range(2), (torch.float64, torch.bfloat16)):
        whole = torch.tensor([[1, -math.inf, 3], [2, 5, math.inf]], dtype=dtype)
        whole[holder, 0] = math.nan
        for program in (lambda x: x.amax(0), lambda x: x.amin(0).exp(), lambda x: x.max().view(1)):
            with strict_layouts():
                pending = program(spread(whole, ROWS))
            (plain,) = layout_of(pending).to_placements()
            assert pending.placements == (plain,)
            # Torch's cached steps for the plain placement must not serve the other.
            DTensor.from_local(pending.to_local(), mesh(), [plain]).full_tensor()
            for each in (pending, copy.deepcopy(pending), pending.redistribute(placements=[ROWS])):
                torch.testing.assert_close(each.full_tensor(), program(whole), equal_nan=True)


@pytest.mark.parametrize(
    "scenario",
    [
        autocast_rounds_no_part,
        a_narrower_target_rounds_no_part,
        no_cast_or_promotion_rounds_a_part,
        a_pending_extreme_keeps_any_rank_s_nan,
    ],
)
def test_on_two_ranks(ranks, scenario):
    ranks(2).run(scenario)
