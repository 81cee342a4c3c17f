"""A model so wide that its shards and activations are sent directly."""

import pytest
import torch
import torch.distributed as dist

from tests.hyper_parallel.autorecipe.tiny import assert_near_gradients, tiny
from tests.models import beside


def wide_tensors_go_directly(mesh):
    fields = {"hidden_size": 192, "num_key_value_heads": 2, "intermediate_size": 3000, "num_hidden_layers": 1}
    model, reference = beside(tiny("llama", **fields), mesh)
    replicas = 1 if mesh == "tp=2" else dist.get_world_size()
    batches = torch.randint(97, (replicas, 6, 64), generator=torch.Generator().manual_seed(0))
    own = batches[dist.get_rank() % replicas]
    with torch.profiler.profile() as profile:
        model(own, labels=own).loss.backward()
    assert "c10d::send" in {event.name for event in profile.events()}
    (sum(reference(ids, labels=ids).loss for ids in batches) / replicas).backward()
    assert_near_gradients(model, reference)


@pytest.mark.parametrize(("mesh", "size"), [("tp=2", 2), ("fsdp=2", 2), ("fsdp=3", 3), ("dp=2,fsdp=2", 4)])
def test_wide_tensors_go_directly(ranks, mesh, size):
    ranks(size).run(wide_tensors_go_directly, mesh)
