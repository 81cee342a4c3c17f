"""What tutorials do to weights, gradients and state dicts is right, or an error."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import distribute_tensor

from hyper_parallel import load_checkpoint, save_checkpoint
from tests.models import assert_close, assert_same_gradients, beside, labelled, small_model

SETUPS = [("phi3", "tp=2", 2), ("qwen3", "dp=2", 2), ("qwen3", "fsdp=2", 2), ("phi3", "fsdp=2,tp=2", 4)]


def assert_same_weights(model, reference):
    for name, weight in reference.named_parameters():
        assert_close(model.get_parameter(name), weight)


def write(family, mesh):
    model, reference = beside(small_model(family), mesh)
    for each in (model, reference):
        torch.manual_seed(dist.get_rank() if each is model else 0)
        for weight in each.model.layers[0].mlp.parameters():
            nn.init.kaiming_uniform_(weight)
        each.lm_head.weight.data.normal_(std=0.1)
        each.model.norm.weight.data.add_(torch.randn_like(each.model.norm.weight))
        each.lm_head.weight.data.add_(torch.rand_like(each.lm_head.weight))
        table = each.get_input_embeddings().weight
        table.data[-2:] = table.data[:-2].mean(0, keepdim=True)
        table.data[3] = 0
        table.data[table.data > 0.2] = 0.2
        each(**labelled("unmasked")).loss.backward()
        table.grad[:-5] = 0
        for weight in each.parameters():
            weight.data -= 0.1 * weight.grad.data
    assert_same_gradients(model, reference)
    assert_same_weights(model, reference)

    weight = model.lm_head.weight
    for tensor in (weight, weight.grad):
        with pytest.raises(NotImplementedError, match=r"\.data\.copy_"):
            tensor.data = tensor.data * 2
    for each in (model, reference):
        try:
            each.lm_head.weight.data[1].zero_()
        except NotImplementedError:
            each.lm_head.weight.data[1] = 0
    assert_same_weights(model, reference)


@pytest.mark.parametrize(("family", "mesh", "size"), SETUPS)
def test_writes_reach_the_shards_or_raise(ranks, family, mesh, size):
    ranks(size).run(write, family, mesh)


def log_a_norm(mesh):
    model, reference = beside(small_model(), mesh)
    norm, expected = (each.lm_head.weight.detach().norm() for each in (model, reference))
    assert norm.full_tensor().item() == pytest.approx(expected.item())
    for read in (lambda: norm.item(), lambda: float(norm)):
        if mesh == "dp=2":
            assert read() == pytest.approx(expected.item())
            continue
        with pytest.raises(RuntimeError, match="full_tensor"):
            read()


@pytest.mark.parametrize("mesh", ["tp=2", "fsdp=2", "dp=2"])
def test_a_ranks_part_of_a_norm_is_not_taken_for_the_norm(ranks, mesh):
    ranks(2).run(log_a_norm, mesh)


def assign_a_gradient():
    model, reference = beside(small_model("phi3"), "fsdp=2,tp=2")
    name = "model.layers.0.mlp.gate_up_proj.weight"
    weight, whole = model.get_parameter(name), reference.get_parameter(name)
    whole.grad = whole.detach().clone()
    replicated = distribute_tensor(whole.grad.clone(), weight.device_mesh)
    weight.grad = replicated.redistribute(placements=weight.placements)
    for each in (model, reference):
        each(**labelled("unmasked")).loss.backward()
    assert_same_gradients(model, reference)


def test_a_plain_dtensor_can_be_a_fused_weights_gradient(ranks):
    ranks(4).run(assign_a_gradient)


def keep_the_best_while_evaluating(folder, family, mesh):
    model, reference = beside(small_model(family), mesh)
    with torch.inference_mode():
        best = {name: each.clone() for name, each in model.state_dict().items()}
        save_checkpoint(folder, model)
    for load in (lambda: model.load_state_dict(best), lambda: load_checkpoint(folder, model)):
        model.lm_head.weight.data.zero_()
        load()
        assert_same_weights(model, reference)


@pytest.mark.parametrize(("family", "mesh"), [("phi3", "tp=2"), ("qwen3", "fsdp=2")])
def test_state_can_be_taken_under_inference_mode(ranks, tmp_path, family, mesh):
    ranks(2).run(keep_the_best_while_evaluating, tmp_path, family, mesh)


def resume_from_the_first_ranks_file(folder, family, mesh):
    model, _ = beside(small_model(family), mesh)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    model(**labelled("unmasked")).loss.backward()
    optimizer.step()
    torch.save((model.state_dict(), optimizer.state_dict()), folder / f"{dist.get_rank()}.pt")
    dist.barrier()
    if dist.get_rank() == 1:
        weights, state = torch.load(folder / "0.pt")
        optimizer.load_state_dict(state)
        for use in (lambda: model.load_state_dict(weights), optimizer.step):
            if mesh == "dp=2":
                use()
                continue
            with pytest.raises(ValueError, match="another rank's shard"):
                use()
    weights, state = torch.load(folder / f"{dist.get_rank()}.pt")
    model.load_state_dict(weights)
    optimizer.load_state_dict(state)
    optimizer.step()


@pytest.mark.parametrize(("family", "mesh", "size"), SETUPS[:3])
def test_another_ranks_shards_are_refused(ranks, tmp_path, family, mesh, size):
    ranks(size).run(resume_from_the_first_ranks_file, tmp_path, family, mesh)


def copy_a_sharded_model():
    with pytest.raises(NotImplementedError, match="copy the model before parallelize"):
        copy.deepcopy(beside(small_model(), "fsdp=2")[0])


def test_a_refused_copy_names_the_way_out(ranks):
    ranks(2).run(copy_a_sharded_model)
