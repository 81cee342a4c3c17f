"""Under cp the library attends in flash attention's place, so it must read packing as that does."""

import pytest
import torch

from hyper_parallel import train_step
from tests.models import assert_close, assert_same_gradients, beside, small_model

LENGTHS = [5, 1, 9, 6]
IDS = torch.arange(3, 24)[None]
POSITIONS = torch.cat([torch.arange(length) for length in LENGTHS])[None]
EDGES = torch.tensor([0, *LENGTHS]).cumsum(0).int()
FLASH = {"cu_seq_lens_q": EDGES, "cu_seq_lens_k": EDGES, "max_length_q": 9, "max_length_k": 9}
FORMS = [
    FLASH,  # rotary attention sees only distances, so the positions need not restart
    FLASH | {"position_ids": POSITIONS},
    {"position_ids": POSITIONS},
    {"position_ids": POSITIONS, "attention_mask": torch.ones_like(IDS)},
]


def packed_for_flash(family, fields, options):
    model, reference = beside(small_model(family, **fields), "cp=2", **options)
    model.config._attn_implementation = "flash_attention_2"  # which cp never calls, so it needs no GPU
    expected = torch.cat([reference(document).logits for document in IDS.split(LENGTHS, 1)], 1)
    expected.square().mean().backward()
    for form in FORMS:
        model.zero_grad()
        found = model(IDS, **form).logits
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)  # rotary tables are float32
        found.square().mean().backward()
        if "position_ids" in form:
            assert_same_gradients(model, reference)
    with pytest.raises(ValueError, match="does not rise from 0 to the call's 21 tokens"):
        train_step(model, FLASH | {"input_ids": IDS, "labels": IDS, "cu_seq_lens_q": EDGES[:-1]})
    with pytest.raises(ValueError, match="cu_seq_lens_k="):
        model(IDS, **FLASH | {"cu_seq_lens_k": EDGES[::2]})


@pytest.mark.parametrize(
    ("family", "fields", "options"),
    [("qwen3", {}, {}), ("mistral", {"sliding_window": 4}, {"cp_ring": True})],
    ids=str,
)
def test_documents_stay_apart(ranks, family, fields, options):
    ranks(2).run(packed_for_flash, family, fields, options)


def packed_for_sdpa():
    model, reference = beside(small_model(), "cp=2")
    for form in FORMS:
        assert_close(*(each(IDS, **form, use_cache=False).logits for each in (model, reference)))


def test_sdpa_reads_packing_as_it_does_in_one_process(ranks):
    ranks(2).run(packed_for_sdpa)
