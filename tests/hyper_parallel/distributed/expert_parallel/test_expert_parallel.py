from pkgutil import resolve_name

import pytest
import torch
import transformers
from torch import nn

from hyper_parallel.distributed.expert_parallel.archetypes import moe_archetypes, recognise
from tests.models import assert_close, assert_same_gradients, beside, labelled, small_model


def block_of(model_type):
    config = transformers.AutoConfig.for_model(model_type, num_hidden_layers=4)
    with torch.device("meta"):
        return transformers.AutoModel.from_config(config).layers[-1].mlp


@pytest.mark.parametrize(
    ("model_type", "name"),
    [
        ("qwen3_moe", "routed"),
        ("mixtral", "routed"),
        ("deepseek_v3", "added_shared"),
        ("qwen2_moe", "gated_shared"),
    ],
)
def test_blocks_are_recognised_by_structure(model_type, name):
    assert recognise(block_of(model_type)).archetype is moe_archetypes()[name]
    assert callable(resolve_name(moe_archetypes()[name].compute_factory))


def test_other_blocks_are_told_apart():
    assert recognise(block_of("qwen3")) is None
    block = block_of("qwen3_moe")
    block.extra = nn.Linear(3, 3)
    with pytest.raises(NotImplementedError, match="none of the archetypes"):
        recognise(block)
    block.experts = nn.ModuleList([nn.Linear(3, 3)])
    with pytest.raises(NotImplementedError, match="in a list"):
        recognise(block)


def experts_held(mesh, ep, fields, frozen):
    reference = small_model("qwen2_moe", num_experts_per_tok=1, **fields).train()
    for name, parameter in reference.named_parameters():
        parameter.requires_grad = not frozen(name)
    model, _ = beside(reference, mesh, ep=ep)
    model.activation_checkpointing_enable()
    for name in ("one-token", "unmasked"):
        batch = labelled("unmasked") | {"output_router_logits": True}
        if name == "one-token":
            batch["input_ids"] = torch.full_like(batch["input_ids"], 9)
        losses = [each(**batch).loss for each in (model, reference)]
        assert_close(*losses)
        for loss in losses:
            loss.backward()
    assert_same_gradients(model, reference)
    return model.model.layers[0].mlp.experts.down_proj.to_local().numel() // (64 * 24 // 4)


def nothing(name):
    return False


def the_experts(name):
    return ".experts." in name


def all_but_the_experts(name):
    return not the_experts(name)


@pytest.mark.parametrize("frozen", [nothing, the_experts, all_but_the_experts])
def test_ranks_without_an_expert_or_a_token_stay_in_step(ranks, frozen):
    assert ranks(4).run(experts_held, "fsdp=2,tp=2", 4, {"num_experts": 5}, frozen) == [8, 8, 4, 0]


def test_ranks_with_the_same_experts_shard_them(ranks):
    assert ranks(4).run(experts_held, "tp=4", 2, {"num_experts": 3}, nothing) == [4, 2, 4, 2]
    assert ranks(4).run(experts_held, "fsdp=4", 2, {"num_experts": 1}, nothing) == [4, 0, 0, 0]
