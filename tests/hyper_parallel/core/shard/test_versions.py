"""Changes in place outside the block, to tensors that an op inside it made or saved."""

import pytest
import torch

from hyper_parallel import strict_layouts
from tests.hyper_parallel.core.shard.test_dispatcher import REPLICATED, ROWS, random, spread


def a_view_can_t_be_changed_and_its_clone_can():
    (whole,) = random((3, 4))
    leaf = spread(whole, ROWS)
    with strict_layouts():
        base = leaf * 2
        view = base[:, :2]
    with pytest.raises(RuntimeError, match=r"is a view and is being modified inplace.*cloning"):
        view.mul_(3)
    (view.clone().mul_(3).sum() + base.sum()).full_tensor().backward()
    assert leaf.grad.full_tensor().tolist() == [[8, 8, 2, 2]] * 3


def a_view_can_t_be_used_once_its_base_has_changed():
    leaf = spread(*random((3, 4)), ROWS)
    for start in (leaf, leaf.detach()):
        with strict_layouts():
            base = start * 2
            view = base.t()[:2]
        base.mul_(leaf)
        with pytest.raises(RuntimeError, match="view of its base has been modified inplace"):
            view.sum()


def a_buffer_s_view_takes_values_but_no_history():
    buffer, leaf = spread(torch.zeros(3, 4), ROWS), spread(torch.ones(3, 2, requires_grad=True), ROWS)
    with strict_layouts():
        view = buffer[:, :2]
    view.add_(leaf.detach())
    assert buffer.full_tensor().tolist() == [[1, 1, 0, 0]] * 3
    with pytest.raises(RuntimeError, match="is being modified inplace"):
        view.add_(leaf)


def a_change_to_a_saved_tensor_is_noticed():
    for changed in ("input", "constant", "result", "detached", "viewed"):
        leaf, constant = spread(*random((3,)), ROWS), spread(torch.ones(3), ROWS)
        with strict_layouts():
            viewed = spread(torch.ones(1), REPLICATED)
            result = (leaf.sin() * constant * viewed.squeeze()).exp()
            loss, detached = result.sum(), result.detach()
        tensors = dict(input=leaf, constant=constant, result=result, detached=detached, viewed=viewed)  # noqa: C408
        with torch.no_grad():
            tensors[changed].mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def a_tensor_that_no_op_saved_may_change():
    leaf = spread(*random((3,)), ROWS)
    with strict_layouts():
        hidden = leaf + 1
        result = hidden + 1
    (hidden.mul_(2) + result.mul_(5)).sum().full_tensor().backward()
    assert leaf.grad.full_tensor().tolist() == [7] * 3


def a_result_that_is_still_on_its_way_can_be_viewed_and_used():
    leaf = spread(*random((4, 2)), ROWS)
    gathered = leaf.redistribute(placements=[REPLICATED], async_op=True)
    with strict_layouts():
        (gathered.t() * 3).sum().backward()
    assert leaf.grad.full_tensor().tolist() == [[3, 3]] * 4


@pytest.mark.parametrize(
    "scenario",
    [
        a_view_can_t_be_changed_and_its_clone_can,
        a_view_can_t_be_used_once_its_base_has_changed,
        a_buffer_s_view_takes_values_but_no_history,
        a_change_to_a_saved_tensor_is_noticed,
        a_tensor_that_no_op_saved_may_change,
        a_result_that_is_still_on_its_way_can_be_viewed_and_used,
    ],
)
def test_on_two_ranks(ranks, scenario):
    ranks(2).run(scenario)
