import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from hyper_parallel.infer.utils import (
    GenerationConfig,
    gather_context_parallel_logits,
    gather_tensor_parallel_logits,
    prepare_logits_for_sampling,
)

WHOLE = torch.arange(21.0).view(3, 7)


def _join_vocabulary(sizes, dim):
    config = GenerationConfig(
        gather_logits=True, logits_process_group=dist.group.WORLD, logits_gather_dim=dim
    )
    return gather_tensor_parallel_logits(WHOLE.split(sizes, dim)[dist.get_rank()], config).tolist()


@pytest.mark.parametrize(("sizes", "dim"), [([2, 2, 2, 1], -1), ([1, 0, 6, 0], -1), ([1, 0, 1, 1], -2)])
def test_unequal_shards_join_in_rank_order(ranks, sizes, dim):
    assert ranks(4).run(_join_vocabulary, sizes, dim) == [WHOLE.tolist()] * 4


def _gather_both(owners):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("cp", "tp"))
    is_own = torch.as_tensor(owners).expand(3) == mesh.get_local_rank("cp")
    local = WHOLE.masked_fill(~is_own[:, None], torch.nan).chunk(2, -1)[mesh.get_local_rank("tp")]
    config = GenerationConfig(
        context_logits_rank=owners,
        context_process_group=mesh.get_group("cp"),
        gather_logits=True,
        logits_process_group=mesh.get_group("tp"),
    )
    whole = prepare_logits_for_sampling(local, config)
    assert local[~is_own].isnan().all()
    return whole.tolist()


@pytest.mark.parametrize("owners", [0, 1, torch.tensor(1), [1, 0, 1], torch.tensor([0, 1, 1])])
def test_rows_come_from_their_owners_within_the_group(ranks, owners):
    assert ranks(4).run(_gather_both, owners) == [WHOLE.tolist()] * 4


def _check_refusals():
    world = dist.group.WORLD
    for owners in (4, -1, 0.0, True, [0, 1], [0, 1, 4], torch.zeros(3, 1, dtype=torch.long)):
        config = GenerationConfig(context_logits_rank=owners, context_process_group=world)
        with pytest.raises(ValueError, match="context_logits_rank="):
            gather_context_parallel_logits(WHOLE, config)
    config = GenerationConfig(gather_logits=True, logits_process_group=world)
    with pytest.raises(ValueError, match="differ outside dimension -1"):
        gather_tensor_parallel_logits(WHOLE[: dist.get_rank()], config)
    config.logits_gather_dim = -3
    with pytest.raises(ValueError, match="logits_gather_dim=-3"):
        gather_tensor_parallel_logits(WHOLE, config)


def test_bad_owners_and_shapes_fail_on_every_rank(ranks):
    ranks(4).run(_check_refusals)


def _check_nothing_changes():
    world, alone = dist.group.WORLD, dist.new_subgroups(1)[0]
    on = {"gather_logits": True, "context_logits_rank": 0}
    for switches, group in [({}, world), (on, alone), (on, None)]:
        config = GenerationConfig(**switches, context_process_group=group, logits_process_group=group)
        assert prepare_logits_for_sampling(WHOLE, config) is WHOLE


def test_nothing_changes_when_off_alone_or_without_a_group(ranks):
    ranks(4).run(_check_nothing_changes)
    assert (
        prepare_logits_for_sampling(WHOLE, GenerationConfig(gather_logits=True, context_logits_rank=1))
        is WHOLE
    )
