"""Runs a split model beside a plain one, each through the same steps."""

import warnings

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from hyper_parallel import clip_grad_norm_, parallelize, train_step
from hyper_parallel.distributed.common.state import state_of
from hyper_parallel.distributed.weights.parameters import whole_of
from tests.models import mesh_of

ODD = {"vocab_size": 97, "intermediate_size": 83, "num_hidden_layers": 2}
ROWS = torch.randint(3, 90, (4, 11), generator=torch.Generator().manual_seed(0))


def on(ranks, mesh):
    return ranks(2 ** (1 + mesh.count(",")))


def split(model, text, **options):
    """From "fsdp=2,tp=2 ep=2"."""
    mesh, *rest = text.split()
    options |= {name: int(value) for name, value in (each.split("=") for each in rest)}
    return parallelize(model, mesh_of(mesh), **options)


def adapted(model, *, seed=0, adapter_name="default", **options):
    """Both factors are random, so that every gradient counts from the first step."""
    import peft  # here, so that ranks which run other tests don't pay for it

    torch.manual_seed(seed)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # of tied embeddings
        config = peft.LoraConfig(**{"r": 3, "lora_alpha": 1, "init_lora_weights": False} | options)
        if isinstance(model, peft.PeftModel):
            model.add_adapter(adapter_name, config)
            return model
        return peft.get_peft_model(model, config, adapter_name)


def own_rows(model, rows=ROWS):
    topology = state_of(model).topology
    return rows.chunk(topology.size("dp", "fsdp"))[
        topology.rank("dp") * topology.size("fsdp") + topology.rank("fsdp")
    ]


def close(found, expected, name="", tolerance=1e-5):
    found = whole_of(found) if isinstance(found, DTensor) else found
    bound = tolerance * max(expected.abs().max().item(), 1e-3)
    torch.testing.assert_close(found, expected, rtol=0, atol=bound, msg=lambda text: f"{name}: {text}")


def same_weights(model, reference):
    """Each rank compares its own replica."""
    for name, weight in model.named_parameters():
        expected = reference.get_parameter(name)
        assert weight.requires_grad == expected.requires_grad, name
        close(weight, expected, name)


def same_gradients(model, reference, tolerance=1e-5):
    for name, weight in model.named_parameters():
        expected = reference.get_parameter(name).grad
        assert (weight.grad is None) == (expected is None), name
        if expected is not None:
            close(weight.grad, expected, name, tolerance)


@torch.no_grad()
def same_logits(model, reference):
    close(model(own_rows(model), use_cache=False).logits, own_rows(model, reference(ROWS).logits), "logits")


def optimizer_of(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)


def step_beside(model, reference, optimizers, *, plain_call=False):
    rows = own_rows(model)
    (expected := reference(input_ids=ROWS, labels=ROWS, use_cache=False).loss).backward()
    if plain_call:
        model(input_ids=rows, labels=rows, use_cache=False).loss.backward()
    else:
        close(train_step(model, [{"input_ids": each, "labels": each} for each in rows.chunk(2)]), expected)
    same_gradients(model, reference)
    close(clip_grad_norm_(model, 0.5), torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.5), "norm")
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
    same_weights(model, reference)


def on_all_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values
