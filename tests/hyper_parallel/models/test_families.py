"""What the judge turns off or cannot see, in the families that need it."""

import torch
import torch.distributed as dist

from hyper_parallel import parallelize
from tests.models import labelled, mesh_of, small_model


def router_gradient_under_jitter():
    model = small_model("mixtral").train()
    for layer in model.model.layers:
        layer.mlp.jitter_noise = 0.3
    parallelize(model, mesh_of("tp=2"))
    torch.manual_seed(dist.get_rank())
    model(**labelled("unmasked")).loss.backward()
    return model.model.layers[0].mlp.gate.weight.grad.to_local()


def test_ranks_jitter_alike(ranks):
    assert torch.equal(*ranks(2).run(router_gradient_under_jitter))


def dtypes_of_gradients():
    model = small_model("deepseek_v3").bfloat16()
    model.model.layers[1].mlp.gate.float()
    parallelize(model, mesh_of("fsdp=2"))(**labelled("unmasked")).loss.backward()
    return {name for name, weight in model.named_parameters() if weight.grad.dtype == torch.float32}


def test_a_float32_router_is_sharded_beside_half_precision(ranks):
    assert ranks(2).run(dtypes_of_gradients) == [{"model.layers.1.mlp.gate.weight"}] * 2
