import pytest
import torch

from conformance.reference.routing import Routing


def test_only_a_near_tie_follows_the_reference():
    routing = Routing()
    with routing.recording():
        torch.tensor([[0.5, 0.4999999, 0.1]]).topk(1)
    with routing.following(torch.float32):
        values, chosen = torch.topk(torch.tensor([[0.4999999, 0.5, 0.1], [0.499, 0.5, 0.1]]), 1, dim=-1)
    assert chosen.tolist() == [[0], [1]]
    assert values.equal(torch.tensor([[0.4999999], [0.5]]))
    assert torch.tensor([0.4999999, 0.5, 0.1]).topk(1).indices.item() == 1


@pytest.mark.parametrize("lowest", [-torch.inf, torch.finfo(torch.float32).min])
def test_a_masked_score_is_neither_a_zero_nor_the_rows_scale(lowest):
    routing = Routing()
    scores = torch.tensor([[0.0, lowest, lowest], [lowest, 0.0, lowest], [0.5, 0.4, lowest]])
    with routing.recording():
        scores.topk(1)
    scores[2, 1] = 0.6
    with routing.following(torch.float32):
        assert scores.topk(1).indices.tolist() == [[0], [1], [1]]
