from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import transformers

from hyper_parallel import parallelize, train_step
from hyper_parallel.distributed.context_parallel import ring
from hyper_parallel.distributed.context_parallel.masks import LazyMask
from hyper_parallel.distributed.context_parallel.pieces import Pieces
from tests.models import assert_close, assert_same_gradients, beside, labelled, mesh_of, small_model

CUTS = [("cp=2", {}), ("cp=2", {"cp_ring": True}), ("tp=2", {"sp": True})]


def saved_bytes(model, batch):
    weights, storages = {weight.shape for weight in model.parameters()}, {}

    def note(tensor):
        if not {tensor.shape, tensor.shape[::-1]} & weights:
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(**batch)
    return sum(storage.nbytes() for storage in storages.values())


def share_of_activations(cp_ring):
    model, reference = beside(small_model().train(), "cp=4", cp_ring=cp_ring)
    ids = torch.arange(512)[None] % 96
    return saved_bytes(model, {"input_ids": ids, "labels": ids}) / saved_bytes(
        reference, {"input_ids": ids, "labels": ids}
    )


@pytest.mark.parametrize("cp_ring", [False, True])
def test_a_rank_keeps_a_quarter_of_the_activations(ranks, cp_ring):
    assert max(ranks(4).run(share_of_activations, cp_ring)) < 1.2 / 4


def ring_in_small_tiles():
    fields = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
    model, reference = beside(small_model(**fields), "cp=2", cp_ring=True)
    with patch.object(ring, "_TILE", 3):
        for name in ("packed", "left-padded"):
            assert_close(*(each(**labelled(name)).loss for each in (model, reference)))
            for each in (model, reference):
                each(**labelled(name)).loss.backward()
    assert_same_gradients(model, reference)


def test_the_ring_merges_tiles(ranks):
    ranks(2).run(ring_in_small_tiles)


def slope_under_dropout():
    pieces = Pieces(dist.group.WORLD, 7, 4, True)
    mask = LazyMask(batch_size=1)
    torch.manual_seed(dist.get_rank())
    point, direction = (torch.randn(3, 1, 2, 4, 5, dtype=torch.float64) for _ in range(2))

    def total(inputs, dropout=0.5):
        torch.manual_seed(0)
        return ring.attend_in_a_ring(*inputs, mask, pieces, 0.3, dropout).sin().sum()

    (gradient,) = torch.autograd.grad(total(point.requires_grad_()), point)
    difference = (total(point + 1e-6 * direction) - total(point - 1e-6 * direction)) / 2e-6
    assert total(point) != total(point, 0.0)
    return (gradient * direction).sum().item(), difference.item()


def test_the_rings_backward_pass_drops_what_its_forward_pass_did(ranks):
    by_gradient, by_difference = map(sum, zip(*ranks(2).run(slope_under_dropout), strict=True))
    assert by_gradient == pytest.approx(by_difference, rel=1e-6)


def unusual_calls(mesh, options):
    model, reference = beside(small_model("qwen3_moe"), mesh, **options)
    ids = torch.arange(14).view(2, 7)
    prefix_mask = torch.ones(7, 7).tril().index_fill(1, torch.tensor([5]), 1).bool().expand(2, 1, 7, 7)
    embeddings = [torch.arange(2 * 7 * 64.0).double().sin().view(2, 7, 64).requires_grad_() for _ in range(2)]
    for calls in (
        [{"input_ids": ids[:, :1]}] * 2,
        [{"input_ids": ids, "attention_mask": prefix_mask}] * 2,
        [{"input_ids": ids, "is_causal": False}] * 2,
        [{"input_ids": ids, "logits_to_keep": 2}] * 2,
        [{"inputs_embeds": each} for each in embeddings],
    ):
        results = []
        for each, call in zip((model, reference), calls, strict=True):
            output = each(
                **call, output_hidden_states=True, output_router_logits="attention_mask" not in call
            )
            results.append([output.logits, *output.hidden_states, *(output.router_logits or ())])
            sum(tensor.sin().mean() for tensor in results[-1]).backward()
        assert_close(*results)
    assert_close(*(each.grad for each in embeddings))
    assert_same_gradients(model, reference)
    with torch.no_grad():
        cache = model(ids[:, :4]).cache
        assert_close(model(ids[:, 4:], cache=cache).logits, reference(ids).logits[:, 4:])


@pytest.mark.parametrize(("mesh", "options"), CUTS, ids=str)
def test_masks_embeddings_caches_and_further_outputs_are_the_references(ranks, mesh, options):
    ranks(2).run(unusual_calls, mesh, options)


def other_heads(kind, mesh, options):
    torch.manual_seed(0)
    config = small_model(pad_token_id=1).config
    model, reference = beside(getattr(transformers, kind)(config).double().eval(), mesh, **options)
    results = [each(torch.arange(2, 16).view(2, 7))[0] for each in (model, reference)]
    for result in results:
        result.sin().sum().backward()
    assert_close(*results)
    assert_same_gradients(model, reference)


@pytest.mark.parametrize("kind", ["Qwen3Model", "Qwen3ForSequenceClassification"])
@pytest.mark.parametrize(("mesh", "options"), [CUTS[0], CUTS[2], ("pp=2", {})], ids=str)
def test_a_model_with_another_head_or_none_trains(ranks, kind, mesh, options):
    ranks(2).run(other_heads, kind, mesh, options)


def with_a_recipe_that_omits_attention(path):
    model = small_model()
    with pytest.raises(NotImplementedError, match=r"layers\.0\.self_attn"):
        parallelize(model, mesh_of("cp=2"), path)
    train_step(parallelize(model, mesh_of("cp=2")), labelled("unmasked"))


def test_a_part_that_may_mix_tokens_is_refused(ranks, tmp_path):
    (tmp_path / "recipe.yaml").write_text('plan_overrides: [{match: "*.mlp", style: mlp}]')
    ranks(2).run(with_a_recipe_that_omits_attention, tmp_path / "recipe.yaml")
