import pytest
import torch

from hyper_parallel.infer.utils import append_attention_mask, build_causal_mask, build_position_ids

IDS = torch.ones(2, 3, dtype=torch.int32)
MASK = torch.tensor([[0, 1, 1], [1, 1, 1]])
X = -torch.inf


def test_positions_count_real_tokens():
    assert build_position_ids(IDS).tolist() == [[0, 1, 2]] * 2
    assert build_position_ids(IDS, MASK.float()).tolist() == [[0, 0, 1], [0, 1, 2]]
    assert build_position_ids(IDS, MASK.float()).dtype == torch.long


def test_causal_mask():
    causal = [[0, X, X], [0, 0, X], [0, 0, 0]]
    assert build_causal_mask(IDS).tolist() == [[causal]] * 2
    padded = build_causal_mask(IDS, MASK, torch.bfloat16)
    assert padded.tolist() == [[[[0, 0, 0], [X, 0, X], [X, 0, 0]]], [causal]]
    assert padded.dtype == torch.bfloat16
    with pytest.raises(ValueError, match=r"dtype=torch\.int64"):
        build_causal_mask(IDS, dtype=torch.long)


@pytest.mark.parametrize("build", [build_position_ids, build_causal_mask])
def test_builders_check_shapes(build):
    with pytest.raises(ValueError, match=r"input_ids .*\(3,\)"):
        build(IDS[0])
    with pytest.raises(ValueError, match=r"attention_mask .*\(1, 3\)"):
        build(IDS, MASK[:1])


def test_appending():
    assert append_attention_mask(None, IDS) is None
    assert append_attention_mask(MASK, IDS[:, 0]).tolist() == [[0, 1, 1, 1], [1] * 4]
    longer = append_attention_mask(MASK.bool(), IDS)
    assert (longer.shape, longer.dtype) == ((2, 6), torch.bool)
    with pytest.raises(ValueError, match=r"next_tokens .*\(3,\)"):
        append_attention_mask(MASK, IDS[0])
