"""Masks can't equal the reference's, so these hold what is true of any right masks."""

import copy
from itertools import combinations

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn

from hyper_parallel import parallelize, train_step
from hyper_parallel.distributed.weights.parameters import local_part
from tests.models import assert_close, labelled, mesh_of, small_model

SEEDINGS = {"one seed": lambda rank: 7, "a seed each": lambda rank: 7 + rank}
MESHES = [
    ("tp=2", {}),
    ("tp=2", {"sp": True}),
    ("cp=2", {}),
    ("cp=2", {"cp_ring": True}),
    ("pp=2", {}),
    ("dp=2", {}),
]


def noisy_model(mesh, options):
    model = small_model("phi3").train()
    for layer in model.model.layers:
        layer.self_attn.attention_dropout = layer.resid_attn_dropout.p = layer.resid_mlp_dropout.p = 0.5
    return parallelize(model, mesh_of(mesh), **options)


def seed(seeding):
    torch.manual_seed(SEEDINGS[seeding](dist.get_rank()))


def draws(mesh, options, seeding):
    """What the first layer on this rank draws between the blocks, and within its attention, in two calls."""
    model, found = noisy_model(mesh, options), {"residual": [], "attention": []}
    layer = next(layer for layer in model.model.layers if hasattr(layer, "self_attn"))
    layer.resid_mlp_dropout.register_forward_hook(lambda _, args, out: found["residual"].append(out == 0))
    layer.self_attn.qkv_proj.register_forward_hook(lambda *_: found["attention"].append(torch.rand(8)))
    seed(seeding)
    for _ in range(2):
        model(**labelled("unmasked"))
    return found


@pytest.mark.parametrize("seeding", SEEDINGS)
@pytest.mark.parametrize(("mesh", "options"), MESHES, ids=str)
def test_replicas_share_masks_and_pieces_do_not(ranks, mesh, options, seeding):
    first, second = ranks(2).run(draws, mesh, options, seeding)
    for one, other in combinations(first["attention"] + second["attention"], 2):
        assert not one.equal(other)
    assert not torch.equal(*first["residual"])
    is_replicated = mesh == "tp=2" and not options
    for one, other in zip(first["residual"], second["residual"], strict=True):
        assert one.equal(other) == is_replicated


def masks_of_the_heads(seeding):
    model = noisy_model("tp=2", {})
    model.set_attn_implementation("eager")
    seed(seeding)
    return model(**labelled("unmasked"), output_attentions=True).attentions[0] == 0


@pytest.mark.parametrize("seeding", SEEDINGS)
def test_the_heads_under_tp_get_masks_of_their_own(ranks, seeding):
    dropped, _ = ranks(2).run(masks_of_the_heads, seeding)
    assert not torch.equal(*dropped.chunk(2, 1))


def with_and_without_checkpointing(mesh, options):
    model, gradients = noisy_model(mesh, options), []
    for reentrant in (None, False, True):
        if reentrant is not None:
            model.activation_checkpointing_enable({"use_reentrant": reentrant})
        seed("a seed each")
        model.zero_grad()
        train_step(model, [labelled("unmasked")] * 2)
        gradients.append([local_part(weight.grad).clone() for weight in model.parameters()])
    assert_close(gradients[1], gradients[0])
    assert_close(gradients[2], gradients[0])


@pytest.mark.parametrize(("mesh", "options"), MESHES, ids=str)
def test_a_seed_reproduces_a_step_and_checkpointing_draws_the_same_masks(ranks, mesh, options):
    ranks(2).run(with_and_without_checkpointing, mesh, options)


def outputs_with_noise_of_the_users(how):
    config = copy.deepcopy(small_model().config)
    model = transformers.Qwen3ForTokenClassification(config).float().train()
    mlp = model.model.layers[0].mlp
    mlp.act_fn, mlp.dropout = nn.Sequential(mlp.act_fn, nn.Dropout(0.5)), nn.Dropout(0.5)
    plain_forward = mlp.forward
    mlp.forward = lambda x: mlp.dropout(plain_forward(x))  # after the sum, as in GPT-2
    parallelize(model, mesh_of("cp=2" if how == "cp" else "tp=2"))
    ids = labelled("unmasked")["input_ids"]
    seed("a seed each")
    if how == "a part":
        return mlp(torch.ones(2, 64))
    if how == "only dropout":
        model.eval().dropout.train()
    model.model.embed_tokens.register_forward_hook(lambda _, args, out: out + torch.rand_like(out))
    return model(ids).logits


@pytest.mark.parametrize("how", ["tp", "cp", "a part", "only dropout"])
def test_any_noise_leaves_the_replicas_equal(ranks, how):
    assert torch.equal(*ranks(2).run(outputs_with_noise_of_the_users, how))


def random_state_is_kept():
    model = parallelize(small_model("qwen3_moe").train(), mesh_of("tp=2"), sp=True)
    before = torch.get_rng_state()
    train_step(model, labelled("unmasked"))
    with model.model.layers[1].register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        model(**labelled("unmasked"))
    return before.equal(torch.get_rng_state())


def test_a_model_that_draws_nothing_leaves_the_generator_alone(ranks):
    assert ranks(2).run(random_state_is_kept) == [True, True]
