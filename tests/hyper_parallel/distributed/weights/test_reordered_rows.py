import copy
import io

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_optimizer_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.optim.optimizer import _default_to_fused_or_foreach, _foreach_supported_types

from tests.hyper_parallel.distributed.checkpoint.splitting import split
from tests.models import assert_close, assert_same_gradients, small_batch, small_model

FULL = StateDictOptions(full_state_dict=True)
SETUPS = [("phi3", "tp=2", 2), ("qwen3_5", "tp=2", 2), ("phi3", "fsdp=2,tp=2", 4)]
FUSED = "model.layers.0.mlp.gate_up_proj.weight"


def backward(model):
    ids = small_batch("unmasked")["input_ids"][:1, :6]
    model(input_ids=ids, labels=ids).loss.backward()


def step(model, optimizer):
    backward(model)
    optimizer.step()
    optimizer.zero_grad()


def with_adam(model, **options):
    return model, torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-2, **options)


def stepped(model, **options):
    step(*(pair := with_adam(model, **options)))
    return pair


def assert_same_weights(model, reference):
    for name, weight in reference.named_parameters():
        assert_close(model.get_parameter(name), weight)


def take_out(folder, family, mesh):
    model, optimizer = stepped(split(small_model(family), mesh), foreach=True)
    reference, its_optimizer = stepped(small_model(family))
    expected = get_state_dict(reference, its_optimizer)
    assert_same_weights(model, reference)
    for name, tensor in model.state_dict().items():
        assert_close(tensor.clone().cpu(), expected[0][name])
    assert_close(get_model_state_dict(model, options=FULL), expected[0])
    assert_close(get_optimizer_state_dict(model, optimizer, options=FULL)["state"], expected[1]["state"])
    dcp.save(dict(enumerate(get_state_dict(model, optimizer))), checkpoint_id=folder)
    plain = dict(enumerate(get_state_dict(*with_adam(small_model(family)))))
    dcp.load(plain, checkpoint_id=folder)
    assert_close([plain[0], plain[1]["state"]], [expected[0], expected[1]["state"]])
    dcp.async_save(model.state_dict(), checkpoint_id=folder / "async").result()
    dcp.load(plain := small_model(family).state_dict(), checkpoint_id=folder / "async")
    assert_close(plain, expected[0])


@pytest.mark.parametrize(("family", "mesh", "size"), SETUPS)
def test_every_way_out_gives_the_plain_models_rows(ranks, tmp_path, family, mesh, size):
    ranks(size).run(take_out, tmp_path, family, mesh)


def put_in(folder, family, mesh):
    trained = stepped(small_model(family))
    step(*(expected := stepped(small_model(family))))
    dcp.save(dict(enumerate(get_state_dict(*trained))), checkpoint_id=folder)
    for way in ("full", "broadcast", "files", "assigned"):
        model, optimizer = with_adam(split(small_model(family), mesh), foreach=way == "full")
        weights, state = copy.deepcopy(get_state_dict(*trained))
        if way == "files":
            dcp.load(found := dict(enumerate(get_state_dict(model, optimizer))), checkpoint_id=folder)
            set_state_dict(model, optimizer, model_state_dict=found[0], optim_state_dict=found[1])
        elif way == "assigned":
            own = model.state_dict()
            weights = {k: distribute_tensor(weights[k], v.device_mesh, v.placements) for k, v in own.items()}
            model.load_state_dict(weights, assign=True)
            model, optimizer = with_adam(model)
            set_optimizer_state_dict(model, optimizer, state, options=FULL)
        else:
            options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=way == "broadcast")
            set_model_state_dict(model, weights, options=options)
            set_optimizer_state_dict(model, optimizer, state, options=options)
        backward(model)
        optimizer.step()
        assert_same_weights(model, expected[0])
        with CommDebugMode() as collectives:
            optimizer.step()
        assert collectives.get_total_counts() == 0


@pytest.mark.parametrize(("family", "mesh", "size"), SETUPS)
def test_every_way_in_resumes_the_plain_models_run(ranks, tmp_path, family, mesh, size):
    ranks(size).run(put_in, tmp_path, family, mesh)


def compute_with_a_weight():
    model, reference = split(small_model("phi3"), "tp=2"), small_model("phi3")
    weight, whole = (each.get_parameter(FUSED).detach() for each in (model, reference))
    assert len(weight.to_local()) == len(whole) // 2
    other = torch.arange(whole.numel(), dtype=whole.dtype).view(whole.shape).sin()
    spread = distribute_tensor(other, weight.device_mesh, weight.placements)
    for function in (
        lambda a, b: 0.9 * b + 0.1 * a,
        lambda a, b: b.clone().lerp_(a, 0.25),
        lambda a, b: a.clone().mul_(b[:, :1]).add_(b[0]),
        lambda a, b: torch.add(a, b, out=torch.empty_like(b)),
        lambda a, b: torch._foreach_add([a, b], [b, a])[1],
        lambda a, b: a.clone().masked_fill_(b > 0, 1),
        lambda a, b: a[3:70].clone(),
        lambda a, b: a.T @ b,
        lambda a, b: a.flatten(),
        lambda a, b: a.sum(1),
        lambda a, b: a.norm(),
        lambda a, b: a.argmax(0),
        lambda a, b: torch.cat([a, b], 1),
        lambda a, b: copy.deepcopy(a).double(),
        lambda a, b: torch.compile(torch.neg, backend="aot_eager")(a),
    ):
        assert_close(function(weight, spread), function(whole, other))
    with pytest.raises(NotImplementedError, match="through a view of a fused weight"):
        weight[:, :2].T.zero_()

    torch.save(model.state_dict(), file := io.BytesIO())
    weight.zero_()
    model.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert_same_weights(copy.deepcopy(model).double(), reference.double())
    assert type(weight) in _foreach_supported_types
    assert _default_to_fused_or_foreach([weight], False) == _default_to_fused_or_foreach([whole], False)


def test_arithmetic_and_copies_see_the_plain_models_rows(ranks):
    ranks(2).run(compute_with_a_weight)


def add_terms_to_the_loss(mesh):
    model, reference = split(small_model("phi3"), mesh), small_model("phi3")
    for each in (model, reference):
        weight = each.get_parameter(FUSED)
        whole = weight.full_tensor() if isinstance(weight, DTensor) else weight
        (whole[:5].square().sum() + whole[-1].sum()).backward()
        backward(each)
        weight.square().sum().backward()
        (weight.to_local() if isinstance(weight, DTensor) else weight).sin().sum().backward()
        backward(each)
    assert_same_gradients(model, reference)


@pytest.mark.parametrize(("mesh", "size"), [("tp=2", 2), ("cp=2,tp=2", 4)])
def test_gradients_from_the_model_and_from_the_users_terms_add_up(ranks, mesh, size):
    ranks(size).run(add_terms_to_the_loss, mesh)


def keep_the_graph():
    found = []
    for model in (split(small_model("phi3"), "tp=2"), small_model("phi3")):
        model.set_attn_implementation("eager")
        ids = small_batch("unmasked")["input_ids"]
        loss = model(input_ids=ids, labels=ids).loss
        found += torch.autograd.grad(loss, model.get_parameter(FUSED), create_graph=True)
    assert_close(*found)


def test_a_gradient_that_keeps_its_graph_has_the_plain_models_rows(ranks):
    ranks(2).run(keep_the_graph)
