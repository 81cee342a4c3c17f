from unittest.mock import patch

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hyper_parallel.distributed.context_parallel import ring, ulysses
from tests.models import assert_close, assert_same_gradients, beside, small_model

LENGTH = 61
WINDOW = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}


class Watch(TorchDispatchMode):
    """Counts the numbers that the host reads, and the tensors that have the sequence twice."""

    reads = squares = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        self.reads += operator is torch.ops.aten._local_scalar_dense.default
        shapes = [each.shape for each in tree_leaves(result) if torch.is_tensor(each) and each.numel()]
        self.squares += sum(shape.count(LENGTH) > 1 for shape in shapes)
        return result


def masked_calls():
    ids, places = (torch.arange(2 * LENGTH).view(2, -1) * 7) % 96, torch.arange(LENGTH)
    padding = places >= torch.tensor([[19], [25]])  # the first tiles see nothing
    return [
        {"input_ids": ids, "labels": ids.masked_fill(~padding, -100), "attention_mask": padding.long()},
        {"input_ids": ids, "labels": ids, "position_ids": (places % 27).expand(2, -1), "use_cache": False},
    ]


def in_small_tiles(cp_ring):
    model, reference = beside(small_model(**WINDOW).train(), "cp=2", cp_ring=cp_ring)
    for call in masked_calls():
        reads = []
        for size in (16, 8):
            (expected := reference(**call).loss).backward()
            with patch.object(ring if cp_ring else ulysses, "_TILE", size), Watch() as watch:
                (loss := model(**call).loss).backward()
            assert_close(loss, expected)
            assert watch.squares == 0
            reads.append(watch.reads)
        assert reads[0] == reads[1]
        with Watch() as watch:
            reference(**call)
        assert watch.squares
        model.activation_checkpointing_enable()
    assert_same_gradients(model, reference)


@pytest.mark.parametrize("cp_ring", [False, True])
def test_no_mask_is_whole_and_the_host_reads_nothing_for_a_tile(ranks, cp_ring):
    ranks(2).run(in_small_tiles, cp_ring)


def slope_under_dropout():
    model, _ = beside(small_model().train(), "cp=2")
    for layer in model.model.layers:
        layer.self_attn.attention_dropout = 0.5
    call = masked_calls()[0]
    point, direction = (
        torch.arange(2.0 * LENGTH * 64).view(2, LENGTH, 64).double().mul(n).sin() for n in (1, 3)
    )

    def total(embeddings):
        torch.manual_seed(0)
        return model(inputs_embeds=embeddings, attention_mask=call["attention_mask"]).logits.sin().sum()

    with patch.object(ulysses, "_TILE", 16):
        total(point.requires_grad_()).backward()
        # The model's norms compute in float32, so the step can't be small.
        difference = (total(point + 1e-3 * direction) - total(point - 1e-3 * direction)) / 2e-3
    assert (point.grad * direction).sum().item() == pytest.approx(difference.item(), rel=1e-2)


def test_a_tile_that_attends_again_drops_the_same_weights(ranks):
    ranks(2).run(slope_under_dropout)
