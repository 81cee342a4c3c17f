import pytest
import torch

from hyper_parallel.distributed.weights.boxes import Box, part_of
from tests.hyper_parallel.distributed.checkpoint.splitting import split, whole_model


def compare_parts_with_the_whole(mesh):
    whole = whole_model("qwen2_moe").state_dict()
    for name, weight in split(whole_model("qwen2_moe"), mesh).named_parameters():
        part = part_of(weight)
        assert part.values.flatten().equal(part.box.of(whole[name]).flatten()), name


@pytest.mark.parametrize("mesh", ["fsdp=2,tp=2", "fsdp=4 ep=2", "cp=2,tp=2 ep=4", "dp=2,fsdp=2"])
def test_a_part_is_where_its_box_says(ranks, mesh):
    ranks(4).run(compare_parts_with_the_whole, mesh)


@pytest.mark.parametrize("limit", [1, 3, 7, 30, 1000])
def test_blocks_cover_a_box_once(limit):
    box, counts, expected = Box((range(1, 3), range(2, 7), range(4))), *torch.zeros(2, 4, 8, 4)
    for block in box.blocks(limit):
        assert 0 < block.size <= limit
        block.of(counts).add_(1)
    box.of(expected).fill_(1)
    assert counts.equal(expected)
