"""Properties of the library's image planner, on drawn image sets and topologies."""

import math
from collections import defaultdict
from itertools import accumulate, pairwise, product
from typing import Any

import torch
import torch.distributed as dist
from hypothesis import strategies as st
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from conformance.findings import Failure
from conformance.judge.trial import Trial
from conformance.ports.hyper_parallel.drawing import visit_draws
from hyper_parallel.distributed.encoder_parallel import planner
from hyper_parallel.distributed.encoder_parallel.contracts import EncoderSegment, EncoderWorkItem
from hyper_parallel.models.qwen2_vl.adapter import images

_WHERE = "plan_segments"
_EXAMPLES = 60
_IMAGE_TOKEN = 1
# Each image's blocks of patches, the buckets, the ranks in a bucket, and the patches in a block.
_SETUPS = st.tuples(
    st.lists(st.integers(1, 30), max_size=9), st.integers(1, 4), st.integers(1, 4), st.sampled_from([1, 4])
)
_SOLVABLE_DEALS = 5000
# The guarantee of dealing the largest first.
_WORST_RATIO = 4 / 3


def judge_planner(trial: Trial) -> None:
    trial.pool.run(_search_for_a_bad_plan, trial.case.subject.seed)


def _search_for_a_bad_plan(run_seed: int) -> None:
    """On a rank, where the port's copy of the library is."""
    if dist.get_rank() == 0:
        visit_draws(_SETUPS, _EXAMPLES, str(run_seed), _require_a_sound_plan)


def _require_a_sound_plan(drawn: tuple[list[int], int, int, int]) -> None:
    blocks, buckets, seats, alignment = drawn
    lengths = [count * alignment for count in blocks]
    if problem := _problem(lengths, buckets, seats, alignment):
        setup = f"images of {lengths} patches, {buckets * seats} ranks, encoder_cp={seats}"
        raise Failure("structure", _WHERE, [0], f"{problem}\nfor {setup}, alignment={alignment}")


def _cost(item: EncoderWorkItem) -> int:
    return item.sequence_length * (item.sequence_length + 16)


def _problem(lengths: list[int], buckets: int, seats: int, alignment: int) -> str | None:
    batch = _batch_with(lengths, alignment)
    items = images.parse_images(batch, math.isqrt(alignment), _IMAGE_TOKEN)
    plan = planner.plan_segments(items, buckets * seats, cost=_cost, encoder_cp=seats, alignment=alignment)
    if len(plan) != buckets * seats or not all(plan):
        return "a rank has no segment, not even a dummy, so it would miss the collectives"
    by_bucket = [plan[start : start + seats] for start in range(0, len(plan), seats)]
    return (
        _span_problem(items, lengths, batch["input_ids"])
        or _packing_problem(by_bucket, alignment)
        or _coverage_problem(plan, items)
        or _balance_problem(by_bucket, items)
    )


def _batch_with(lengths: list[int], alignment: int) -> dict[str, Any]:
    """Three images to a row, with a text token before each."""
    side = math.isqrt(alignment)
    rows = [
        [
            token
            for length in lengths[start : start + 3]
            for token in [0] + [_IMAGE_TOKEN] * (length // alignment)
        ]
        for start in range(0, len(lengths), 3)
    ]
    return {
        "input_ids": pad_sequence([torch.tensor(row) for row in rows or [[0]]], True, padding_side="left"),
        "pixel_values": torch.empty(sum(lengths), 0),
        "image_grid_thw": torch.tensor([[1, side, length // side] for length in lengths]).view(-1, 3).long(),
    }


def _span_problem(items: list[EncoderWorkItem], lengths: list[int], input_ids: Tensor) -> str | None:
    if [(item.payload_start, item.payload_stop) for item in items] != list(
        pairwise([0, *accumulate(lengths)])
    ):
        return "the images' rows of pixels don't follow each other"
    claimed = [
        [item.batch_index, item.decoder_token_start + step]
        for item in items
        for step in range(item.decoder_token_length)
    ]
    is_right = claimed == (input_ids == _IMAGE_TOKEN).nonzero().tolist()
    return None if is_right else "the images' spans are not the placeholders of the sequence"


def _packing_problem(by_bucket: list[list[list[EncoderSegment]]], alignment: int) -> str | None:
    for bucket in by_bucket:
        if (
            len(
                {
                    tuple((segment.item, segment.local_padded_length) for segment in packed)
                    for packed in bucket
                }
            )
            > 1
        ):
            return "the ranks of a bucket differ in their images or padded lengths"
        for packed in bucket:
            lengths = [segment.local_padded_length for segment in packed]
            if [segment.packed_offset for segment in packed] != [0, *accumulate(lengths[:-1])]:
                return (
                    f"the packed offsets {[segment.packed_offset for segment in packed]} are not contiguous"
                )
            if any(length % alignment for length in lengths):
                return f"the padded lengths {lengths} are not aligned"
            if any(segment.is_dummy and segment.local_valid_length != 1 for segment in packed):
                return "a dummy segment must have one valid patch"
    return None


def _coverage_problem(plan: list[list[EncoderSegment]], items: list[EncoderWorkItem]) -> str | None:
    covered: dict[EncoderWorkItem | None, list[int]] = defaultdict(list)
    for segment in (segment for packed in plan for segment in packed):
        covered[segment.item] += range(segment.local_start, segment.local_start + segment.local_valid_length)
    for item in items:
        if sorted(covered[item]) != list(range(item.sequence_length)):
            return f"the patches of image {item.item_id} are not covered exactly once"
    return None


def _balance_problem(by_bucket: list[list[list[EncoderSegment]]], items: list[EncoderWorkItem]) -> str | None:
    buckets, costs = range(len(by_bucket)), list(map(_cost, items))
    if len(buckets) ** len(items) > _SOLVABLE_DEALS:
        return None
    heaviest = max(sum(_cost(segment.item) for segment in bucket[0] if segment.item) for bucket in by_bucket)
    best = min(
        max(
            sum(cost for cost, chosen in zip(costs, deal, strict=True) if chosen == bucket)
            for bucket in buckets
        )
        for deal in product(buckets, repeat=len(items))
    )
    return (
        f"the heaviest bucket costs {heaviest}, and {best} is possible"
        if heaviest > _WORST_RATIO * best
        else None
    )
