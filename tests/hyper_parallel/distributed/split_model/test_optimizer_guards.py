import copy
import warnings

import pytest
import torch
import torch.distributed as dist

from hyper_parallel import clip_grad_norm_, parallelize, train_step
from hyper_parallel.distributed.weights.parameters import local_part
from tests.models import assert_close, assert_same_gradients, beside, labelled, mesh_of, small_model


def tiny_loss(logits, labels, vocab_size, **_):
    return logits.float().square().mean() * 1e-7


def gradient_norms_in_float16(mesh):
    model, reference = beside(small_model().float().train(), mesh)
    model.loss_function = reference.loss_function = tiny_loss
    exact = reference(**labelled("unmasked")).loss
    exact.backward()
    norms = [torch.nn.utils.clip_grad_norm_(reference.parameters(), 1.0)]
    for scaler in (torch.amp.GradScaler("cpu", enabled=False), torch.amp.GradScaler("cpu", 2.0**28)):
        optimizer = torch.optim.SGD(model.parameters())
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = train_step(model, [labelled("unmasked")] * 2, scaler=scaler)
        scaler.unscale_(optimizer)
        norms.append(clip_grad_norm_(model, 1.0))
        assert loss.item() == pytest.approx(exact.item(), rel=0.01)
    with pytest.raises(ValueError, match="scaler=1024"):
        train_step(model, labelled("unmasked"), scaler=1024)
    return [float(norm / norms[0]) for norm in norms[1:]]


@pytest.mark.parametrize("mesh", ["tp=2", "fsdp=2", "pp=2"])
def test_a_scaler_keeps_small_gradients_from_underflowing(ranks, mesh):
    for unscaled, scaled in ranks(2).run(gradient_norms_in_float16, mesh):
        assert unscaled == 0
        assert scaled == pytest.approx(1, rel=0.01)


def overflow_on_one_rank(mesh, options):
    model, _ = beside(small_model("qwen3_moe").float().train(), mesh, **options)
    # DTensor itself agrees only where the first gradient is split, so a norm's comes first.
    weights = sorted(model.parameters(), key=lambda weight: weight.ndim)
    optimizer, scaler, outcomes = torch.optim.SGD(weights, lr=0.1), torch.amp.GradScaler("cpu", 8.0), []
    for overflows in (True, False):
        before = local_part(weights[0]).clone()
        optimizer.zero_grad()
        scaler.scale(model(**labelled("unmasked")).loss).backward()
        if overflows and dist.get_rank() == 1:
            local_part(weights[-1].grad).fill_(torch.inf)
        scaler.step(optimizer)
        scaler.update()
        outcomes.append((local_part(weights[0]).equal(before), scaler.get_scale()))
    return outcomes


@pytest.mark.parametrize(("mesh", "options"), [("pp=2", {}), ("tp=2", {}), ("fsdp=2", {"ep": 2})], ids=str)
def test_all_ranks_skip_a_step_that_overflowed_on_one(ranks, mesh, options):
    assert ranks(2).run(overflow_on_one_rank, mesh, options) == [[(True, 4.0), (False, 4.0)]] * 2


def clip_with_torch():
    model, reference = beside(small_model(), "pp=2")
    for each in (model, reference):
        each(**labelled("unmasked")).loss.backward()
    with pytest.raises(RuntimeError, match=r"call hyper_parallel\.clip_grad_norm_"):
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    assert_same_gradients(model, reference)
    assert_close(clip_grad_norm_(model, 0.1), torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.1))
    assert_same_gradients(model, reference)


def test_torchs_clipping_refuses_a_stage_and_still_clips_a_plain_model(ranks):
    ranks(2).run(clip_with_torch)


def step_with_an_early_optimizer(mesh):
    model = copy.deepcopy(small_model())
    early = torch.optim.SGD(model.parameters())
    train_step(parallelize(model, mesh_of(mesh)), labelled("unmasked"))
    with pytest.raises(RuntimeError, match="make it after parallelize"):
        early.step()
    torch.optim.SGD(model.parameters()).step()


@pytest.mark.parametrize("mesh", ["tp=2", "pp=2"])
def test_an_optimizer_from_before_the_split_is_refused(ranks, mesh):
    ranks(2).run(step_with_an_early_optimizer, mesh)


def warnings_of_a_step(dtype):
    model, _ = beside(small_model().to(dtype), "tp=2")
    with warnings.catch_warnings(record=True, action="always") as caught:
        train_step(model, labelled("unmasked"))
    return sum("rounds most" in str(each.message) for each in caught)


def test_a_step_warns_of_weights_that_are_too_narrow_to_learn(ranks):
    assert ranks(2).run(warnings_of_a_step, torch.bfloat16) == [1, 1]
    assert ranks(2).run(warnings_of_a_step, torch.float32) == [0, 0]
