"""Inputs of unusual shapes give what the reference gives, or raise on all ranks where it raises."""

import math
import warnings

import pytest
import torch
import torch.distributed as dist

from hyper_parallel import train_step
from hyper_parallel.distributed.context_parallel.masks import LazyMask
from tests.models import beside, labelled, small_model

IDS = torch.arange(1, 15).view(2, 7)
POSITIONS = [(1, 4), (1, 5), (1, 8), (2, 1), (1, 1), (3, 7), (1, 7)]
MASKS = [(2, 4), (2, 8), (1, 7), (3, 7), (2, 7), (2, 1, 1, 7), (2, 1, 7, 8), (2, 1, 5, 7)]


def odd_inputs():
    for rows, length in POSITIONS:
        yield f"positions {rows, length}", {"position_ids": torch.arange(3, 3 + length).repeat(rows, 1)}
    yield "positions without rows", {"position_ids": torch.arange(7)}
    for shape in MASKS:
        for is_shown in (True, False):
            mask = torch.ones(shape, dtype=torch.bool)
            mask[..., 1] = is_shown
            yield f"mask {shape}, {is_shown}", {"attention_mask": mask}


def loss_or_nan(compute):
    try:
        return compute().item()
    except (ValueError, RuntimeError, IndexError):
        return math.nan


def outcomes(mesh, options):
    model, reference = beside(small_model(), mesh, **options)
    found = {}
    for name, inputs in odd_inputs():
        call = {"input_ids": IDS, "labels": IDS, "use_cache": False, **inputs}
        found[name] = (
            loss_or_nan(lambda call=call: reference(**call).loss),
            loss_or_nan(lambda call=call: model(**call).loss),
            loss_or_nan(lambda call=call: train_step(model, call)),
        )
    return found


@pytest.mark.parametrize(
    ("mesh", "options"), [("cp=2", {}), ("cp=2", {"cp_ring": True}), ("pp=2", {})], ids=str
)
def test_unusual_shapes_fare_as_in_the_reference(ranks, mesh, options):
    for found in ranks(2).run(outcomes, mesh, options):
        assert {math.isnan(expected) for expected, *_ in found.values()} == {True, False}
        for name, losses in found.items():
            assert losses == pytest.approx(losses[:1] * 3, nan_ok=True), name


def fails_inside_the_ring():
    model, _ = beside(small_model(), "cp=2", cp_ring=True)
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        patch.setattr(LazyMask, "block", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            model(**labelled("unmasked"), use_cache=False)
    dist.barrier()
    return model(**labelled("unmasked"), use_cache=False).loss.item()


def test_the_ranks_go_on_after_an_error_inside_the_ring(ranks):
    expected = small_model()(**labelled("unmasked")).loss.item()
    assert ranks(2).run(fails_inside_the_ring) == pytest.approx([expected] * 2)


def warnings_with_router_logits():
    model, _ = beside(small_model("qwen3_moe").train(), "cp=2")
    with warnings.catch_warnings(record=True, action="always") as caught:
        model(**labelled("unmasked"), output_router_logits=True)
    return [str(each.message) for each in caught if "view tensor" in str(each.message)]


def test_no_output_is_a_view_that_fully_shard_warns_of(ranks):
    assert ranks(2).run(warnings_with_router_logits) == [[], []]
