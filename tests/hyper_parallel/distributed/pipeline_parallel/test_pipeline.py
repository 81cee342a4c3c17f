import gc
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import transformers

from hyper_parallel import clip_grad_norm_, parallelize, train_step
from tests.models import assert_close, assert_same_gradients, beside, labelled, mesh_of, small_model


def two_calls_and_one_backward_pass(mesh):
    model, reference = beside(small_model(tie_word_embeddings=True), mesh)
    for each in (model, reference) * 2:
        chosen, rejected = (each(**labelled(name)).loss for name in ("packed", "left-padded"))
        (chosen - rejected).sigmoid().backward()
    assert_same_gradients(model, reference)


@pytest.mark.parametrize(("size", "mesh"), [(2, "pp=2"), (4, "pp=2,fsdp=2")])
def test_tied_copies_are_summed_once_at_the_end_of_a_backward_pass(ranks, size, mesh):
    ranks(size).run(two_calls_and_one_backward_pass, mesh)


def tied_under_two_names(mesh):
    model, reference = beside(small_model(tie_word_embeddings=True), mesh)
    batch = labelled("unmasked")
    for each in (model, reference):
        decayed = [weight for name, weight in each.named_parameters() if "embed" not in name]
        each(**batch).loss.backward()
        torch.optim.SGD(decayed, lr=0.1, weight_decay=1).step()
        each.zero_grad()
    for owner, trains in (("model.embed_tokens", False), ("lm_head", True)):
        for each in (model, reference):
            each.get_submodule(owner).requires_grad_(trains)
        expected = reference(**batch).loss
        expected.backward()
        assert_close(train_step(model, batch), expected)
        assert_same_gradients(model, reference)


@pytest.mark.parametrize(("size", "mesh"), [(2, "pp=2"), (4, "pp=2,fsdp=2")])
def test_tied_copies_stay_one_weight_whatever_is_done_to_one_name(ranks, size, mesh):
    ranks(size).run(tied_under_two_names, mesh)


def norms_with_a_frozen_stage():
    gc.collect()  # earlier tests' pipelines
    reference = small_model().requires_grad_(False)
    reference.lm_head.requires_grad_()
    norms = []
    for each in beside(reference, "pp=2"):
        each(**labelled("unmasked")).loss.backward()
        norms.append(clip_grad_norm_([weight for weight in each.parameters() if weight.requires_grad], 1e9))
    assert_close(*norms)


def test_a_stage_may_have_nothing_to_clip(ranks):
    ranks(2).run(norms_with_a_frozen_stage)


def layers_held(counts):
    model, reference = beside(small_model("qwen3_moe", num_hidden_layers=5), "pp=4", pp_layers=counts)
    batch = labelled("right-padded") | {"output_router_logits": True}
    reference(**batch).loss.backward()
    train_step(model, [batch] * 5)
    assert_same_gradients(model, reference)
    return sorted({int(name.split(".")[2]) for name in model.state_dict() if ".layers." in name})


def test_stages_hold_only_their_layers(ranks):
    assert ranks(4).run(layers_held, None) == [[0, 1], [2], [3], [4]]
    assert ranks(4).run(layers_held, [1, 1, 2, 1]) == [[0], [1], [2, 3], [4]]


def order_of_passes(schedule):
    model, order = parallelize(small_model(), mesh_of("pp=2")), []
    norm = model.model.layers[dist.get_rank()].input_layernorm
    norm.register_forward_hook(lambda *_: order.append("F"))
    norm.weight.register_hook(lambda _: order.append("B"))
    train_step(model, [labelled("unmasked")] * 3, schedule=schedule)
    return "".join(order)


def test_each_schedule_runs_in_its_order(ranks):
    assert ranks(2).run(order_of_passes, "gpipe") == ["FFFBBB"] * 2
    assert ranks(2).run(order_of_passes, "1f1b") == ["FFBFBB", "FBFBFB"]


def bad_calls():
    mesh, ids = mesh_of("pp=2"), torch.tensor([[3, 4]])
    with pytest.raises(NotImplementedError, match="more stages than the model's 1 layers"):
        parallelize(small_model(num_hidden_layers=1), mesh)
    for counts in ([2], [1, 2], [2, 0], 2):
        with pytest.raises(ValueError, match=r"^pp_layers="):
            parallelize(small_model(), mesh, pp_layers=counts)
    model, reference = beside(small_model(), "pp=2")
    with pytest.raises(ValueError, match="already parallel"):
        parallelize(model, mesh)
    with pytest.raises(ValueError, match="input_ids holds 96"):
        model(ids + 92)
    with pytest.raises(ValueError, match="labels holds 96"):
        model(ids, labels=ids + 92)
    with pytest.raises(NotImplementedError, match="output_hidden_states"):
        model(ids, output_hidden_states=True)
    assert_close(model(ids, return_dict=False)[0], reference(ids).logits)


def test_bad_calls_raise_on_every_stage_and_lose_nothing(ranks):
    ranks(2).run(bad_calls)


def classify(kind, labels):
    torch.manual_seed(0)
    reference = kind(small_model(pad_token_id=0).config).double().eval()
    model, _ = beside(reference, "pp=2")
    ids = torch.tensor([[5, 6, 7, 8], [9, 4, 0, 0]])
    inputs = {"input_ids": ids, "attention_mask": (ids != 0).long()}
    with pytest.raises((ValueError, IndexError), match="out of bounds"):
        model(**inputs, labels=labels + 7)
    found, expected = (each(**inputs, labels=labels) for each in (model, reference))
    assert_close(found.logits, expected.logits)
    assert model.config.problem_type == reference.config.problem_type
    for output in (found, expected):
        output.loss.backward()
    assert_same_gradients(model, reference)


@pytest.mark.parametrize(
    ("kind", "labels"),
    [
        (transformers.Qwen3ForSequenceClassification, torch.tensor([0, 1])),
        (transformers.Qwen3ForTokenClassification, torch.tensor([[0, 1, 1, 0], [1, 0, 1, 1]])),
    ],
)
def test_classifiers_match_on_right_padded_rows(ranks, kind, labels):
    ranks(2).run(classify, kind, labels)


def tied_ends_around_a_middle():
    model, reference = beside(small_model(tie_word_embeddings=True, num_hidden_layers=4).train(), "pp=4")
    with patch.object(dist, "batch_isend_irecv", side_effect=AssertionError("NCCL needs all stages here")):
        for each in (model, reference):
            each(**labelled("unmasked")).loss.backward()
    assert_same_gradients(model, reference)


def test_tied_weights_travel_in_no_collective_that_the_middle_stages_skip(ranks):
    ranks(4).run(tied_ends_around_a_middle)
