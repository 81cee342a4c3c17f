"""Calls that would be silently wrong raise on every rank, and leave the model usable."""

from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from hyper_parallel import GenerationConfig, generate
from hyper_parallel.distributed.split_model import call_guard
from tests.models import assert_close, assert_same_gradients, beside, labelled, small_model


def call_with_other_rows(mesh):
    model, reference = beside(small_model(tie_word_embeddings=True), mesh)
    good, own = labelled("unmasked"), labelled("unmasked", dist.get_rank())
    for call in (
        lambda: model(**own),
        lambda: model(own["input_ids"]),
        lambda: model.forward(**good | {"labels": own["labels"]}),
        lambda: model(good["input_ids"][: 1 + dist.get_rank()]),
        lambda: model(inputs_embeds=reference.get_input_embeddings()(own["input_ids"])),
        lambda: model.train(dist.get_rank() == 0)(**good),
        *[lambda: model.eval().model(own["input_ids"])] * (mesh == "tp=2"),
    ):
        with pytest.raises(ValueError, match="must get the same rows"), torch.no_grad():
            call()
    if mesh == "pp=2":
        with pytest.raises(RuntimeError, match="call the model"):
            model.model(good["input_ids"])
    for each in (model.eval(), reference):
        each.forward(**good).loss.backward()  # past the hooks, as PEFT calls a model
    assert_same_gradients(model, reference)


@pytest.mark.parametrize("mesh", ["tp=2", "cp=2", "pp=2"])
def test_ranks_of_one_replica_must_get_the_same_rows(ranks, mesh):
    ranks(2).run(call_with_other_rows, mesh)


def other_rows_in_one_replica():
    model, _ = beside(small_model(), "fsdp=2,tp=2")
    with pytest.raises(ValueError, match="must get the same rows"):
        model(**labelled("unmasked", int(dist.get_rank() == 3)))


def test_the_other_replicas_raise_too_where_they_would_wait(ranks):
    ranks(4).run(other_rows_in_one_replica)


def evaluate_on_one_replica():
    model, reference = beside(small_model(), "dp=2")
    if dist.get_rank() == 0:
        with torch.no_grad():
            assert_close(model(**labelled("unmasked")).loss, reference(**labelled("unmasked")).loss)
    dist.barrier()


def test_a_replica_may_evaluate_on_its_own(ranks):
    ranks(2).run(evaluate_on_one_replica)


def comparisons_while_decoding():
    model, ids = beside(small_model(), "tp=2")[0], labelled("unmasked")["input_ids"]
    with patch.object(call_guard, "agree", wraps=call_guard.agree) as agree:
        generate(model, ids, GenerationConfig(max_new_tokens=3))
        model.generate(ids, max_new_tokens=3)
        while_decoding = agree.call_count
        model(ids)
    return while_decoding, agree.call_count


def test_decoding_pays_for_no_comparison_of_a_token(ranks):
    assert ranks(2).run(comparisons_while_decoding) == [(0, 1)] * 2


def decode_an_early_layer():
    model, reference = beside(small_model(), "tp=2", sp=True)
    for each in (model, reference):
        output = each(**labelled("unmasked"), output_hidden_states=True)
        early = each.lm_head(each.model.norm(output.hidden_states[1]))
        (output.loss + early.logsumexp(-1).mean()).backward()
    assert_same_gradients(model, reference)


def test_under_sp_the_last_norm_can_be_called_on_its_own(ranks):
    ranks(2).run(decode_an_early_layer)


def call_the_decoder(mesh):
    with pytest.raises(RuntimeError, match="call the model"):
        beside(small_model(), mesh)[0].model(labelled("unmasked")["input_ids"])


@pytest.mark.parametrize("mesh", ["dp=2", "cp=2"])
def test_a_decoder_whose_weights_the_model_gathers_is_refused(ranks, mesh):
    ranks(2).run(call_the_decoder, mesh)
