import copy
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.tensor import DTensor

from hyper_parallel import clip_grad_norm_, from_pretrained, generate, parallelize, train_step
from hyper_parallel.distributed.data_parallel import policies
from hyper_parallel.distributed.weights.parameters import local_part
from tests.models import assert_close, assert_same_gradients, beside, labelled, mesh_of, small_model


def loaded_in(dtype, model):
    """Unlike `to`, loading leaves the rotary table in float32."""
    config, weights = copy.deepcopy(model.config), copy.deepcopy(model.state_dict())
    return type(model).from_pretrained(None, config=config, state_dict=weights, dtype=dtype).train()


def gradient_error(model, reference):
    """Relative, over all of this rank's weights."""
    pairs = [
        (weight.grad.full_tensor(), reference.get_parameter(name).grad.float())
        for name, weight in model.named_parameters()
    ]
    assert {found.dtype for found, _ in pairs} == {torch.float32}
    found, expected = (torch.cat([each.flatten() for each in side]) for side in zip(*pairs, strict=True))
    return float((found - expected).norm() / expected.norm())


def step_in_bfloat16(mesh, options, family):
    exact = small_model(family, tie_word_embeddings=True, vocab_size=97).float().train()
    model, _ = beside(exact, mesh, mixed_precision="bfloat16", **options)
    narrow, batch, dtypes = loaded_in(torch.bfloat16, exact), labelled("right-padded"), set()
    exact(**batch).loss.backward()
    with torch.autocast("cpu", torch.bfloat16):
        expected = narrow(**batch).loss
    expected.backward()
    for name, module in model.named_modules():
        if name.endswith("o_proj"):
            module.register_forward_hook(lambda part, _, out: dtypes.update((part.weight.dtype, out.dtype)))

    loss = train_step(model, [batch, batch])
    assert dtypes == {torch.bfloat16}
    assert {weight.dtype for weight in model.parameters()} == {torch.float32}
    assert loss.item() == pytest.approx(expected.item(), rel=2**-8)
    # What bfloat16 costs a single process sets the bound.
    own = [(narrow.get_parameter(name).grad, weight.grad) for name, weight in exact.named_parameters()]
    rounding = (
        sum((a - b).square().sum() for a, b in own).sqrt() / sum(b.square().sum() for _, b in own).sqrt()
    )
    assert gradient_error(model, exact) < 2 * rounding
    if mesh in ("dp=2", "fsdp=2") and not options:  # the same arithmetic as in one process
        assert gradient_error(model, narrow) == 0

    before = [local_part(weight).clone() for weight in model.parameters()]
    torch.optim.SGD(model.parameters(), lr=1e-4).step()
    assert not any(local_part(a).equal(b) for a, b in zip(model.parameters(), before, strict=True))
    embeds = exact.get_input_embeddings()(batch["input_ids"]).detach()
    assert model.eval()(inputs_embeds=embeds).logits.dtype == torch.bfloat16
    assert model.generate(batch["input_ids"][:1], max_new_tokens=2, min_new_tokens=2).shape[0] == 1


@pytest.mark.parametrize(
    ("size", "mesh", "options", "family"),
    [
        (2, "dp=2", {}, "qwen3"),
        (2, "fsdp=2", {}, "qwen3"),
        (2, "tp=2", {"sp": True}, "phi3"),
        (2, "cp=2", {}, "qwen3"),
        (2, "pp=2", {}, "qwen3"),
        (2, "fsdp=2", {"ep": 2}, "qwen3_moe"),
        (4, "pp=2,tp=2", {"cpu_offload": True}, "qwen3"),
    ],
    ids=str,
)
def test_mixed_precision_computes_in_bfloat16_and_trains_float32(ranks, size, mesh, options, family):
    ranks(size).run(step_in_bfloat16, mesh, options, family)


def sum_of_two_ranks():
    exact = small_model().float().train()
    model, _ = beside(exact, "fsdp=2", mixed_precision=torch.bfloat16)
    model.model.layers[0].requires_grad_(False)
    model(**labelled("unmasked"))
    model.requires_grad_(True)
    model(**labelled("unmasked", dist.get_rank())).loss.backward()
    narrow, by_rank = loaded_in(torch.bfloat16, exact), []
    for rank in range(2):
        with torch.autocast("cpu", torch.bfloat16):
            loss = narrow(**labelled("unmasked", rank)).loss
        by_rank.append(torch.autograd.grad(loss, list(narrow.parameters())))
    for weight, first, second in zip(model.parameters(), *by_rank, strict=True):
        assert weight.grad.full_tensor().equal((first.float() + second.float()) / 2)


def test_gradients_are_reduced_in_float32_also_for_a_layer_that_began_frozen(ranks):
    ranks(2).run(sum_of_two_ranks)


def steps_in_float16(mesh):
    model, reference = beside(small_model().float().train(), mesh, mixed_precision="float16")
    batch = labelled("unmasked")
    with pytest.raises(ValueError, match="scaler=None"):
        train_step(model, batch)
    optimizer, scales = torch.optim.SGD(model.parameters(), lr=0.1), []
    scaler = torch.amp.GradScaler("cpu", 2.0**30, backoff_factor=2.0**-20)
    reference(**batch).loss.backward()
    expected = torch.nn.utils.clip_grad_norm_(reference.parameters(), 1.0)
    for _ in range(2):  # the first overflows, and leaves the weights as they are
        optimizer.zero_grad()
        train_step(model, batch, scaler=scaler)
        scaler.unscale_(optimizer)
        norm = clip_grad_norm_(model, 1.0)
        scaler.step(optimizer)
        scaler.update()
        scales.append(scaler.get_scale())
    assert scales == [2.0**10] * 2
    assert norm.item() == pytest.approx(expected.item(), rel=0.01)
    assert gradient_error(model, reference) < 0.01


@pytest.mark.parametrize("mesh", ["pp=2", "tp=2"])
def test_all_ranks_back_off_from_a_scale_that_overflows_float16(ranks, mesh):
    ranks(2).run(steps_in_float16, mesh)


def dtypes_of_a_router():
    config = small_model("deepseek_v3").config
    plain, seen = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32), {}
    plain._keep_in_fp32_modules_strict = {"mlp.gate.weight"}
    model = parallelize(plain, mesh_of("tp=2"), mixed_precision="bfloat16")
    for name in ("gate", "shared_experts.up_proj"):
        model.model.layers[-1].mlp.get_submodule(name).register_forward_hook(
            lambda part, _, out, name=name: seen.update({name: (part.weight.dtype, out[0].dtype)})
        )
    assert train_step(model, labelled("unmasked")).isfinite()
    assert seen == {"gate": (torch.float32,) * 2, "shared_experts.up_proj": (torch.bfloat16,) * 2}


def test_what_transformers_keeps_in_float32_computes_in_float32(ranks):
    ranks(2).run(dtypes_of_a_router)


def widened_unit_by_unit(mesh, folder):
    narrow = loaded_in(torch.bfloat16, small_model().bfloat16())
    narrow.model.norm.requires_grad_(False)
    model, waiting = copy.deepcopy(narrow), []

    def counting(unit, **options):
        waiting.append(sum(weight.dtype == torch.bfloat16 for weight in model.model.layers.parameters()))
        return torch.distributed.fsdp.fully_shard(unit, **options)

    with patch.object(policies, "fully_shard", counting):
        parallelize(model, mesh_of(mesh), mixed_precision="bfloat16")
    in_a_layer = len(list(model.model.layers[0].parameters()))
    assert waiting == [in_a_layer * left for left in reversed(range(len(model.model.layers)))] + [0]
    loaded = from_pretrained(folder, mesh_of(mesh), mixed_precision="bfloat16")
    for name, weight in model.named_parameters():
        assert weight.dtype == (torch.float32 if weight.requires_grad else torch.bfloat16)
        assert loaded.get_parameter(name).full_tensor().equal(narrow.get_parameter(name).float())
        assert weight.full_tensor().equal(narrow.get_parameter(name))
    assert train_step(model, labelled("unmasked")) == train_step(loaded, labelled("unmasked"))


@pytest.mark.parametrize("mesh", ["fsdp=2", "tp=2"])
def test_a_unit_is_moved_and_widened_only_when_it_is_sharded(ranks, mesh, tmp_path):
    small_model().bfloat16().save_pretrained(tmp_path)
    ranks(2).run(widened_unit_by_unit, mesh, str(tmp_path))


def offloaded_step(mesh):
    model, reference = beside(small_model(tie_word_embeddings=True).train(), mesh, cpu_offload=True)
    batch = labelled("unmasked")
    (expected := reference(**batch).loss).backward()
    assert_close(train_step(model, [batch, batch]), expected)
    assert_same_gradients(model, reference)
    assert all(isinstance(weight, DTensor) for weight in model.parameters())
    options = {"input_ids": batch["input_ids"], "max_new_tokens": 2}
    assert model.eval().generate(**options).equal(reference.eval().generate(**options))
    assert generate(model, **options).equal(reference.generate(**options))
    assert_close(*(each.get_input_embeddings()(batch["input_ids"]) for each in (model, reference)))
    with pytest.raises(RuntimeError, match="call the model"):
        model.model(batch["input_ids"])
    next(model.parameters()).register_hook(lambda gradient: gradient * 0)
    with pytest.raises(ValueError, match="register_hook"):
        model(**batch)
    for name, value in (("mixed_precision", "float8"), ("mixed_precision", True), ("cpu_offload", "yes")):
        with pytest.raises(ValueError, match=f"{name}={value!r}"):
            parallelize(reference, mesh_of(mesh), **{name: value})


@pytest.mark.parametrize("mesh", ["fsdp=2", "tp=2", "pp=2"])
def test_offload_changes_no_result(ranks, mesh):
    ranks(2).run(offloaded_step, mesh)
