from dataclasses import FrozenInstanceError, fields, replace

import pytest

from hyper_parallel.distributed.encoder_parallel.contracts import EncoderSegment, EncoderWorkItem
from hyper_parallel.distributed.encoder_parallel.planner import plan_segments

ITEM = EncoderWorkItem(0, 1, 16, 4, 2, 5, 8, 24, {"grid_thw": (1, 4, 4)})
SEGMENT = EncoderSegment(ITEM, 0, 6, 8, 0)
NUMBERS = [
    (record, field.name) for record in (ITEM, SEGMENT) for field in fields(record) if field.type is int
]


@pytest.mark.parametrize(("record", "name"), NUMBERS)
def test_negative_numbers_are_refused(record, name):
    with pytest.raises(ValueError, match=f"{name}=-1"):
        replace(record, **{name: -1})


def test_impossible_ranges_are_refused():
    with pytest.raises(ValueError, match="payload_stop=7"):
        replace(ITEM, payload_stop=7)
    with pytest.raises(ValueError, match="local_valid_length=9"):
        replace(SEGMENT, local_valid_length=9)


def test_records_are_frozen():
    with pytest.raises(FrozenInstanceError):
        ITEM.item_id = 3


def test_an_image_is_cut_into_aligned_segments_and_idle_ranks_get_a_dummy():
    item = replace(ITEM, sequence_length=12)
    plan = plan_segments([item], 4, cost=lambda item: 1, encoder_cp=2, alignment=4)
    assert plan[:2] == [[EncoderSegment(item, 0, 8, 8, 0)], [EncoderSegment(item, 8, 4, 8, 0)]]
    assert [(segment.is_dummy, segment.local_valid_length) for (segment,) in plan[2:]] == [(True, 1)] * 2
