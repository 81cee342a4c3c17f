"""The recorder rests on which of torch's operators make and apply a mask."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from conformance.worker.masks import MaskRecorder

WAYS = {
    "dropout": lambda x: F.dropout(x, 0.25),
    "in place": lambda x: F.dropout(x * 1, 0.25, inplace=True),
    "native": lambda x: torch.native_dropout(x, 0.25, True)[0],
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.25),
    "a piece of a draw": lambda x: x.masked_fill(torch.rand(2, *x.shape)[1] < 0.25, 0),
}


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_a_mask_is_seen_once_forward_and_again_when_recomputed(way):
    values = torch.randn(2, 2, 8, 8, requires_grad=True)
    with MaskRecorder() as recorder:
        checkpoint(lambda x: way(x).sin(), values, use_reentrant=False).sum().backward()
    (drawn,), (redrawn,), (applied,), *_ = recorder.masks
    assert drawn.values.equal(redrawn.values)
    assert applied.mask.shape == applied.masked.shape == values.shape


@pytest.mark.parametrize("rate", [0.0, 0.25])
def test_a_fused_kernel_is_known_to_hide_its_mask(rate):
    heads = torch.empty(1, 2, 8, 8, device="meta")
    with MaskRecorder() as recorder:
        torch.ops.aten._scaled_dot_product_flash_attention(heads, heads, heads, rate)
    assert bool(recorder.masks.hiding_places) == bool(rate)
