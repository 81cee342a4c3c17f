"""A user's hook does what it does on the plain model, or is refused."""

import pytest
import torch

from hyper_parallel import parallelize, train_step
from tests.models import assert_close, assert_same_gradients, beside, labelled, mesh_of, small_model


def steer_the_layers():
    model, reference = beside(small_model(), "pp=2")
    for each in (model, reference):
        for part in (*each.model.layers, each.model.norm):
            part.register_forward_hook(lambda _, args, output: output * 1.5 + 0.1)
    losses = [each(**labelled("unmasked")).loss for each in (model, reference)]
    assert_close(*losses)
    sum(losses).backward()
    assert_same_gradients(model, reference)


def test_a_hook_runs_only_on_the_stage_that_has_its_module(ranks):
    ranks(2).run(steer_the_layers)


def hook_a_gradient(mesh):
    plain, batch = small_model(tie_word_embeddings=True), labelled("unmasked")
    with plain.lm_head.weight.register_hook(torch.neg), pytest.raises(NotImplementedError, match="a hook"):
        parallelize(plain, mesh_of(mesh))
    model, reference = beside(plain, mesh)
    for weight in (*model.parameters(), *reference.parameters()):
        weight.register_hook(lambda gradient: gradient.clamp(-1e-3, 1e-3))
    if mesh == "tp=2":
        sum(each(**batch).loss for each in (model, reference)).backward()
        assert_same_gradients(model, reference)
        return
    for call in (lambda: model(**batch), lambda: train_step(model, batch)):
        with pytest.raises(ValueError, match="has a hook from register_hook"):
            call()


@pytest.mark.parametrize("mesh", ["tp=2", "dp=2", "cp=2", "pp=2"])
def test_a_gradient_hook_works_or_is_refused(ranks, mesh):
    ranks(2).run(hook_a_gradient, mesh)


def step_within_the_backward_pass():
    model, _ = beside(small_model(tie_word_embeddings=True), "pp=2")
    refusals = []

    def step(weight):
        try:
            torch.optim.SGD([weight], lr=0).step()
        except RuntimeError as error:
            refusals.append("tied weight" in str(error))

    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(step)
    model(**labelled("unmasked")).loss.backward()
    torch.optim.SGD(model.parameters()).step()
    return refusals


def test_no_optimizer_steps_on_half_of_a_tied_weights_gradient(ranks):
    assert ranks(2).run(step_within_the_backward_pass) == [[True]] * 2


def ask_for_some_gradients():
    model, _ = beside(small_model(), "pp=2")
    with pytest.raises(NotImplementedError, match="call backward"):
        torch.autograd.grad(model(**labelled("unmasked")).loss, list(model.parameters()))


def test_autograd_grad_leaves_no_stage_waiting(ranks):
    ranks(2).run(ask_for_some_gradients)


def call_forward_after_a_hook_has_raised():
    model, reference = beside(small_model(), "fsdp=2")
    with model.register_forward_pre_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        model(**labelled("unmasked"))
    assert_close(model.forward(**labelled("unmasked")).loss, reference(**labelled("unmasked")).loss)


def test_a_hook_that_raised_leaves_the_model_usable(ranks):
    ranks(2).run(call_forward_after_a_hook_has_raised)
