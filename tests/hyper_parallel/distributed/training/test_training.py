from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.tensor import DTensor

from hyper_parallel import clip_grad_norm_, train_step
from tests.models import assert_close, assert_same_gradients, beside, labelled, small_batch, small_model
from tests.running import run_pytest


def mean_loss(reference, batches):
    batches = [{"use_cache": False, **batch} for batch in batches]
    count = sum((batch["labels"][:, 1:] != -100).sum() for batch in batches)
    loss = sum(reference(**batch, num_items_in_batch=count).loss for batch in batches)
    loss.backward()
    return loss.detach()


def two_steps_without_zeroing(mesh, options, frozen):
    reference = small_model(tie_word_embeddings=True, vocab_size=97).train()
    for name, parameter in reference.named_parameters():
        parameter.requires_grad = not any(part in name for part in frozen)
    model, _ = beside(reference, mesh, **options)
    for batches in ([labelled("packed"), labelled("left-padded")], [labelled("right-padded")]):
        assert_close(train_step(model, batches), mean_loss(reference, batches))
        assert_same_gradients(model, reference)


@pytest.mark.parametrize("frozen", [(), ("embed_tokens", "layers.0"), ("layers.1", "model.norm")], ids=str)
@pytest.mark.parametrize(("mesh", "options"), [("pp=2", {}), ("cp=2", {}), ("tp=2", {"sp": True})], ids=str)
def test_steps_accumulate_and_leave_frozen_weights(ranks, mesh, options, frozen):
    ranks(2).run(two_steps_without_zeroing, mesh, options, frozen)


def a_rank_without_labels(mesh):
    model, reference = beside(small_model().train(), mesh)
    batches = [labelled("right-padded", shard) for shard in range(2)]
    batches[1]["labels"].fill_(-100)
    assert_close(train_step(model, batches[dist.get_rank()]), mean_loss(reference, batches))
    assert_same_gradients(model, reference)
    assert train_step(model, batches[1]) == 0
    assert_same_gradients(model, reference)


@pytest.mark.parametrize("mesh", ["dp=2", "fsdp=2"])
def test_the_mean_is_over_the_labels_of_all_ranks(ranks, mesh):
    ranks(2).run(a_rank_without_labels, mesh)


def largest_gather(call):
    with patch.object(dist, "all_gather", wraps=dist.all_gather) as gather:
        call()
    return max(each.args[1].numel() for each in gather.call_args_list)


def logits_stay_split():
    model, reference = beside(small_model(vocab_size=1001), "tp=2", sp=True)
    batch = labelled("right-padded")
    own_logits = batch["labels"].numel() * 500
    assert largest_gather(lambda: model(batch["input_ids"])) >= own_logits
    assert largest_gather(lambda: train_step(model, batch)) < own_logits / 10
    assert largest_gather(lambda: model(**batch).loss.backward()) < own_logits / 10
    options = {"shift_labels": batch["labels"].clamp(min=7), "ignore_index": 7, "num_items_in_batch": 11}
    found, expected = (each(**batch, **options) for each in (model, reference))
    assert isinstance(found.logits, DTensor)
    assert_close(found.loss, expected.loss)
    assert_close(found.logits, expected.logits)


def test_the_loss_never_gathers_the_logits(ranks):
    ranks(2).run(logits_stay_split)


def smoothed_with_an_empty_shard():
    model, reference = beside(small_model(vocab_size=5), "tp=4")
    ids = torch.arange(12).view(2, 6) % 5
    expected = F.cross_entropy(reference(ids).logits[:, :-1].mT, ids[:, 1:], label_smoothing=0.3)
    expected.backward()
    assert_close(train_step(model, {"input_ids": ids, "labels": ids}, label_smoothing=0.3), expected.float())
    assert_same_gradients(model, reference)


def test_a_rank_may_hold_none_of_the_vocabulary(ranks):
    ranks(4).run(smoothed_with_an_empty_shard)


def test_an_empty_tp_shard_trains_under_fsdp():
    arguments = "--hp-family qwen3 --hp-variant base --hp-mesh fsdp=2,tp=2 --hp-check backward,step"
    run = run_pytest(f"{arguments} --hp-config intermediate_size=1")
    assert [case["status"] for case in run.cases] == ["passed"] * 2, run.output


def small_sums():
    model, reference = beside(small_model().train(), "tp=2", sp=True)
    batch = labelled("unmasked")
    with patch.object(DTensor, "redistribute", side_effect=AssertionError("a sum for one parameter")):
        train_step(model, [batch, batch])
    mean_loss(reference, [batch])
    with model.model.norm.register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        train_step(model, batch)
    assert_same_gradients(model, reference)
    for each in (model, reference):
        each(**batch).loss.backward()
    assert_same_gradients(model, reference)


def test_a_step_sums_the_norms_gradients_together_and_keeps_them_through_an_error(ranks):
    ranks(2).run(small_sums)


def squared_logits(logits, labels, vocab_size, **_):
    return logits.square().mean()


def with_a_loss_of_ones_own():
    model, reference = beside(small_model(), "cp=2")
    model.loss_function = reference.loss_function = squared_logits
    assert_close(train_step(model, labelled("unmasked")), mean_loss(reference, [labelled("unmasked")]))
    assert_same_gradients(model, reference)
    with pytest.raises(ValueError, match="own loss_function"):
        train_step(model, labelled("unmasked"), label_smoothing=0.1)


def test_a_models_own_loss_gets_whole_logits(ranks):
    ranks(2).run(with_a_loss_of_ones_own)


def failing_loader(first):
    yield first
    raise OSError("the disk is gone")


def bad_batches(mesh):
    model, reference = beside(small_model(), mesh)
    good, is_odd_one = labelled("unmasked"), dist.get_rank() == 1
    for bad, words in [
        (small_batch("unmasked"), "needs the tensors input_ids and labels"),
        (good | {"labels": good["labels"] + 200}, "labels holds"),
        (good | {"input_ids": good["input_ids"] + 1}, "input_ids holds 96"),
        (good | {"labels": good["labels"][:, 1:]}, "shape"),
        (good["input_ids"], "not a dict"),
        (good | {"labels": good["labels"].float()}, "labels is torch.float32"),
        (good | {"labels": good["labels"].byte()}, "labels is torch.uint8"),
        (good | {"input_ids": good["input_ids"].float()}, "input_ids is torch.float32"),
        (good | {"position_ids": good["input_ids"][:, :4]}, r"position_ids has shape \(4, 4\)"),
        (good | {"attention_mask": torch.arange(28)[None]}, r"attention_mask has shape \(1, 28\)"),
        (good | {"attention_mask": [[1] * 28] * 4}, "attention_mask is a list"),
        (good | {"shift_labels": good["labels"][:, 1:]}, r"the labels have shape \(4, 27\)"),
        (good | {"logits_to_keep": 2}, r"the logits will have \(4, 2\)"),
    ]:
        with pytest.raises(ValueError, match=rf"batches\[1\].*{words}"):
            train_step(model, [good, bad if is_odd_one else good])
    with pytest.raises(ValueError, match="batches=None"):
        train_step(model, None if is_odd_one else good)
    with pytest.raises(OSError if is_odd_one else ValueError, match="the disk is gone"):
        train_step(model, failing_loader(good) if is_odd_one else [good, good])
    with pytest.raises(ValueError, match="equally many" if mesh == "fsdp=2" else "batches differ"):
        train_step(model, [] if is_odd_one else [good])
    if mesh != "fsdp=2":
        with pytest.raises(ValueError, match="batches differ"):
            train_step(model, labelled("unmasked", shard=dist.get_rank()))
    with pytest.raises(ValueError, match="schedule='zero'"):
        train_step(model, good, schedule="zero")
    with pytest.raises(ValueError, match="parallelize"):
        train_step(reference, good)
    assert all(parameter.grad is None for parameter in model.parameters())
    assert_close(train_step(model, good), mean_loss(reference, [good]))


@pytest.mark.parametrize("mesh", ["fsdp=2", "pp=2", "tp=2"])
def test_one_ranks_bad_batch_raises_on_all_and_loses_nothing(ranks, mesh):
    ranks(2).run(bad_batches, mesh)


def worst_error_under_autocast(mesh, options):
    reference = small_model("qwen2_moe", tie_word_embeddings=True, num_experts_per_tok=8).float().train()
    model, _ = beside(reference, mesh, **options)
    batches = [labelled(name) for name in ("right-padded", "packed", "unmasked")]
    with torch.autocast("cpu", torch.bfloat16):
        train_step(model, batches)
    mean_loss(reference, batches)
    pairs = [(weight.grad, reference.get_parameter(name).grad) for name, weight in model.named_parameters()]
    pairs = [(found.full_tensor() if isinstance(found, DTensor) else found, exact) for found, exact in pairs]
    return max(float((found - exact).norm() / exact.norm()) for found, exact in pairs if exact.ndim > 1)


@pytest.mark.parametrize(
    ("mesh", "options"), [("dp=2", {}), ("cp=2", {}), ("pp=2", {}), ("fsdp=2", {"ep": 2})], ids=str
)
def test_no_batch_is_lost_under_autocast(ranks, mesh, options):
    # bfloat16 rounds by about 0.05 here, and a lost batch is over 0.5.
    assert max(ranks(2).run(worst_error_under_autocast, mesh, options)) < 0.15


def inference_then_errors(mesh):
    model, reference = beside(small_model().train(), mesh)
    batch = labelled("unmasked")
    with torch.inference_mode():
        assert_close(model(batch["input_ids"]).logits, reference(batch["input_ids"]).logits)
    with model.model.layers[0].mlp.register_full_backward_hook(lambda *_: 1 / 0):  # noqa: SIM117
        with pytest.raises(ZeroDivisionError):
            train_step(model, batch)
    model.zero_grad()
    assert_close(train_step(model, batch), mean_loss(reference, [batch]))
    with pytest.raises(IndexError), torch.no_grad():
        model(batch["input_ids"] + 100)
    assert_same_gradients(model, reference)


@pytest.mark.parametrize("mesh", ["dp=2", "fsdp=2"])
def test_inference_mode_and_caught_errors_leave_training_right(ranks, mesh):
    ranks(2).run(inference_then_errors, mesh)


def losses_in_mixed_precision(mesh, options):
    reference = small_model("qwen2_moe", tie_word_embeddings=True).float().train()
    reference.set_experts_implementation("grouped_mm")
    model, _ = beside(reference, mesh, **options)
    model.activation_checkpointing_enable()
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=1e-3, foreach=True), []
    batch = labelled("right-padded") | {"output_router_logits": True}
    for _ in range(3):
        with torch.autocast("cpu", torch.bfloat16):
            losses.append(train_step(model, [batch, batch]).item())
        clip_grad_norm_(model, 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return reference(**batch).loss.item(), losses


@pytest.mark.parametrize(
    ("mesh", "options"), [("pp=2,cp=2", {"cp_ring": True}), ("cp=2,tp=2", {"sp": True, "ep": 2})], ids=str
)
def test_adamw_learns_under_autocast_with_the_default_experts(ranks, mesh, options):
    for exact, losses in ranks(4).run(losses_in_mixed_precision, mesh, options):
        assert losses[0] == pytest.approx(exact, rel=0.05)
        assert losses[2] < losses[1] < losses[0]


def norms(mesh, options):
    model, reference = beside(
        small_model("qwen3_moe", tie_word_embeddings=True, num_experts=7), mesh, **options
    )
    for each in (model, reference):
        each(**labelled("unmasked")).logits.square().mean().backward()
    for norm_type, given in ((2, model), (1, model.parameters()), ("inf", list(model.parameters()))):
        limit = float(torch.nn.utils.clip_grad_norm_(reference.parameters(), 1e9, norm_type)) / 2
        expected = torch.nn.utils.clip_grad_norm_(reference.parameters(), limit, norm_type)
        assert_close(clip_grad_norm_(given, limit, norm_type), expected)
        assert_same_gradients(model, reference)
    if dist.get_rank() == 3:
        model.model.layers[1].mlp.experts.down_proj.grad.to_local().fill_(torch.nan)
    for norm_type in (2, "inf"):
        with pytest.raises(RuntimeError, match="norm is nan"):
            clip_grad_norm_(model, 1.0, norm_type, error_if_nonfinite=True)


@pytest.mark.parametrize(("mesh", "options"), [("pp=2,tp=2", {}), ("fsdp=4", {"ep": 2})], ids=str)
def test_clipping_counts_each_element_once_in_any_norm(ranks, mesh, options):
    ranks(4).run(norms, mesh, options)
