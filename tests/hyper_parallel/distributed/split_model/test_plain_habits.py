"""What users do with a plain model, done with a split one: new parameters, embeddings, state dicts."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file
from torch import nn

from hyper_parallel import load_checkpoint, save_checkpoint, train_step
from tests.hyper_parallel.distributed.adapters.comparing import (
    ODD,
    ROWS,
    adapted,
    close,
    on,
    optimizer_of,
    own_rows,
    same_gradients,
    same_logits,
    same_weights,
    split,
    step_beside,
)
from tests.models import small_model


def with_bottlenecks(model, seed):
    """After each layer, as a loop over the layers adds them."""
    torch.manual_seed(seed)
    for layer in model.model.layers:
        layer.bottleneck = nn.Sequential(nn.Linear(64, 3), nn.Tanh(), nn.Linear(3, 64)).double()
        layer.register_forward_hook(lambda layer, args, hidden: hidden + layer.bottleneck(hidden))
    return model


class WithTemperature(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model, self.temperature = model, nn.Parameter(torch.full((97,), 0.5, dtype=torch.float64))

    def forward(self, rows):
        return (self.model(rows, use_cache=False).logits * self.temperature).logsumexp(-1).mean()


def train_added_weights(folder, mesh):
    reference = with_bottlenecks(small_model(**ODD), 0)
    model = with_bottlenecks(split(small_model(**ODD), mesh), 0 if "pp" in mesh else dist.get_rank())
    optimizers = optimizer_of(model), optimizer_of(reference)
    if mesh in ("cp=2", "tp=2"):  # whose ranks must agree also before any training
        same_logits(model, reference)
    step_beside(model, reference, optimizers)
    step_beside(model, reference, optimizers, plain_call=True)
    model.save_pretrained(folder)
    saved = load_file(folder / "model.safetensors")
    for name, weight in reference.named_parameters():
        close(saved[name], weight, name)

    wrapper, plain = WithTemperature(model), WithTemperature(reference)
    if "pp" in mesh:
        with pytest.raises(ValueError, match=r"temperature was added .* every stage of pp holds"):
            wrapper(ROWS)
        return
    wrapper(own_rows(model)).backward()
    plain(ROWS).backward()
    same_gradients(wrapper, plain)


@pytest.mark.parametrize("mesh", ["dp=2", "cp=2", "tp=2", "pp=2", "fsdp=2,tp=2 sp=1"])
def test_added_parameters_start_equal_and_train_as_in_one_process(ranks, tmp_path, mesh):
    on(ranks, mesh).run(train_added_weights, tmp_path, mesh)


def add_what_nothing_can_reduce():
    model, batch = split(small_model(**ODD), "tp=2 sp=1"), {"input_ids": ROWS, "labels": ROWS}
    layer = model.model.layers[0]

    def require_refusal(words):
        for call in (lambda: model(**batch), lambda: train_step(model, batch)):
            with pytest.raises(ValueError, match=words):
                call()
        assert all(weight.grad is None for weight in model.parameters())

    layer.mlp.up_proj.gain = nn.Parameter(torch.ones(3))
    require_refusal("up_proj.gain was added or replaced after parallelize, inside a block")
    layer.mlp.up_proj.gain.requires_grad_(False)
    original, model.model.norm.weight = model.model.norm.weight, nn.Parameter(torch.ones(64))
    require_refusal("model.norm.weight was added or replaced after parallelize, in the place")
    model.model.norm.weight = original
    original, layer.mlp = layer.mlp, small_model(**ODD).model.layers[0].mlp
    require_refusal("mlp.gate_proj.weight was added or replaced after parallelize, in the place")
    layer.mlp = original
    model.gain = nn.Parameter(torch.ones(64, dtype=torch.float64))
    layer.register_forward_hook(lambda layer, args, own_tokens: own_tokens * model.gain)
    with pytest.raises(RuntimeError, match="different gradients for gain"):
        model(**batch).loss.backward()


def test_parameters_that_nothing_can_reduce_are_refused(ranks):
    ranks(2).run(add_what_nothing_can_reduce)


def exchange_the_head(mesh):
    model, reference = split(small_model(**ODD), mesh), small_model(**ODD)
    for each in (model, reference):
        torch.manual_seed(0)
        each.lm_head = nn.Linear(64, 97).double()
    step_beside(model, reference, (optimizer_of(model), optimizer_of(reference)))


@pytest.mark.parametrize("mesh", ["tp=2", "cp=2", "pp=2"])
def test_a_new_head_is_trained(ranks, mesh):
    ranks(2).run(exchange_the_head, mesh)


def embed_ids(mesh):
    fields = {**ODD, "tie_word_embeddings": True}
    model, reference = split(small_model(**fields), mesh), small_model(**fields)
    for with_an_adapter in (False, True):
        if with_an_adapter:
            model, reference = (adapted(each, target_modules=["embed_tokens"]) for each in (model, reference))
        found, expected = (
            model.get_input_embeddings()(own_rows(model)),
            reference.get_input_embeddings()(ROWS),
        )
        close(found, own_rows(model, expected))
        model(inputs_embeds=found * 2, labels=own_rows(model), use_cache=False).loss.backward()
        reference(inputs_embeds=expected * 2, labels=ROWS).loss.backward()
        same_gradients(model, reference)
        model.zero_grad()
        reference.zero_grad()


@pytest.mark.parametrize("mesh", ["tp=2", "cp=2", "pp=2", "fsdp=2,tp=2"])
def test_the_embedding_takes_ids_and_gets_its_gradient(ranks, mesh):
    on(ranks, mesh).run(embed_ids, mesh)


def load_plain_tensors(mesh):
    reference = small_model("phi3", **ODD)
    model = split(copy.deepcopy(reference), mesh)
    same_logits(model, reference)
    with torch.no_grad():
        for weight in reference.parameters():
            weight.copy_(weight.flip(0))
    model.load_state_dict(reference.state_dict())
    same_weights(model, reference)
    same_logits(model, reference)
    with pytest.raises(RuntimeError, match="size mismatch for model"):
        model.load_state_dict({name: each[1:] for name, each in reference.state_dict().items()})


def assigning_keeps_a_tie(mesh):
    reference = small_model(tie_word_embeddings=True)
    model = split(copy.deepcopy(reference), mesh)
    with torch.no_grad():
        reference.lm_head.weight.mul_(2)
    model.load_state_dict(copy.deepcopy(reference.state_dict()), assign=True)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    same_logits(model, reference)


@pytest.mark.parametrize("mesh", ["tp=2", "fsdp=2"])
def test_assigning_keeps_a_tie(ranks, mesh):
    on(ranks, mesh).run(assigning_keeps_a_tie, mesh)


@pytest.mark.parametrize("mesh", ["pp=2", "fsdp=2,tp=2"])
def test_a_plain_state_dict_loads(ranks, mesh):
    on(ranks, mesh).run(load_plain_tensors, mesh)


@torch.enable_grad()
def loss_with_gradients(model, rows):
    (loss := model(rows, labels=rows).loss).backward()
    return loss.detach()


def step_with_adafactor(folder, mesh, other_mesh):
    for make in (
        lambda model: torch.optim.Adafactor(model.parameters(), lr=0.05),
        lambda model: transformers.Adafactor(model.parameters(), beta1=0.5),
    ):
        reference = small_model("phi3", **ODD)
        model, resumed = (split(copy.deepcopy(reference), each) for each in (mesh, other_mesh))
        optimizers = make(model), make(reference)
        step_beside(model, reference, optimizers)
        save_checkpoint(folder, model, optimizers[0])
        load_checkpoint(folder, resumed, optimizer := make(resumed))
        step_beside(resumed, reference, (optimizer, optimizers[1]))
        losses = [
            each.step(partial(loss_with_gradients, trained, ROWS))
            for each, trained in ((optimizer, resumed), (optimizers[1], reference))
        ]
        close(*losses)
        same_weights(resumed, reference)


@pytest.mark.parametrize(("mesh", "other_mesh"), [("tp=2", "fsdp=2"), ("pp=2", "tp=2")])
def test_adafactor_steps_and_resumes_as_in_one_process(ranks, tmp_path, mesh, other_mesh):
    ranks(2).run(step_with_adafactor, tmp_path, mesh, other_mesh)
