"""Deals images to ranks and packs their segments. Pure, so every rank derives the same plan."""

import heapq
from collections.abc import Callable, Sequence

from hyper_parallel.distributed.encoder_parallel.contracts import EncoderSegment, EncoderWorkItem


def plan_segments(
    items: Sequence[EncoderWorkItem],
    ranks: int,
    *,
    cost: Callable[[EncoderWorkItem], int],
    encoder_cp: int = 1,
    alignment: int = 1,
) -> list[list[EncoderSegment]]:
    """Each rank's packed call of the tower.

    Neighbouring ranks form buckets of `encoder_cp`. The costliest image left goes to the lightest bucket,
    and is cut there into one segment a rank, of equal lengths that are multiples of `alignment`.
    """
    if encoder_cp < 1 or ranks < 1 or ranks % encoder_cp:
        raise ValueError(f"encoder_cp={encoder_cp} does not divide ranks={ranks}")
    buckets: list[list[EncoderWorkItem]] = [[] for _ in range(ranks // encoder_cp)]
    loads = [(0, index) for index in range(len(buckets))]
    for own_cost, item in sorted(
        ((cost(item), item) for item in items), key=lambda each: (-each[0], each[1].item_id)
    ):
        load, lightest = loads[0]
        buckets[lightest].append(item)
        heapq.heapreplace(loads, (load + own_cost, lightest))
    return [
        _pack(sorted(bucket, key=lambda item: item.item_id), seat, encoder_cp, alignment)
        for bucket in buckets
        for seat in range(encoder_cp)
    ]


def _pack(bucket: list[EncoderWorkItem], seat: int, seats: int, alignment: int) -> list[EncoderSegment]:
    segments, offset = [], 0
    for item in bucket:
        padded = -(-item.sequence_length // (seats * alignment)) * alignment
        start = min(seat * padded, item.sequence_length)
        segments.append(
            EncoderSegment(item, start, min(padded, item.sequence_length - start), padded, offset)
        )
        offset += padded
    return segments or [EncoderSegment(None, 0, 1, alignment, 0)]
