"""Finds a batch's images in the flat pixel tensor and in the decoder's tokens."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

from torch import Tensor

from hyper_parallel.distributed.encoder_parallel.contracts import EncoderWorkItem


def parse_images(
    batch: Mapping[str, Any], merge_size: int, token_id: int, noun: str = "image", width: int | None = None
) -> list[EncoderWorkItem]:
    """Without `input_ids`, as in a call of the tower alone, the spans lie end to end in row 0."""
    pixels, grids, input_ids = batch.get("pixel_values"), batch.get("image_grid_thw"), batch.get("input_ids")
    pixel_name, grid_name = "pixel_values" + "_videos" * (noun == "video"), f"{noun}_grid_thw"
    if pixels is None:
        return []
    if grids is None:
        raise ValueError(f"{pixel_name} came without {grid_name}")
    if grids.ndim != 2 or grids.shape[1] != 3 or grids.is_floating_point():
        raise ValueError(f"{grid_name} is not three whole numbers for each {noun}, but {tuple(grids.shape)}")
    if width is not None and pixels.shape[1:].numel() != width:
        raise ValueError(f"the patches of {noun} 0 have {pixels.shape[1:].numel()} values each, not {width}")
    geometry = [tuple(grid) for grid in grids.tolist()]
    names = [f"{noun} {index} (grid {t} x {h} x {w})" for index, (t, h, w) in enumerate(geometry)]
    patches = [frames * height * across for frames, height, across in geometry]
    stops = list(accumulate(patches, initial=0))
    for name, (frames, height, across), stop in zip(names, geometry, stops[1:], strict=True):
        if min(frames, height, across) < 1 or height % merge_size or across % merge_size:
            raise ValueError(f"{name} can't be merged in blocks of {merge_size} x {merge_size} patches")
        if stop > len(pixels):
            raise ValueError(f"{name} ends at patch {stop}, but {pixel_name} has {len(pixels)} rows")
    if stops[-1] != len(pixels):
        last = f", up to the end of {names[-1]}" if names else ""
        raise ValueError(f"{pixel_name} has {len(pixels)} rows, but {grid_name} describes {stops[-1]}{last}")

    rows = [count // merge_size**2 for count in patches]
    if input_ids is None or not rows:
        spans = [(0, stop // merge_size**2, count) for stop, count in zip(stops, rows, strict=False)]
    else:
        spans = _spans((input_ids == token_id).nonzero(), rows, names, noun)
    return [
        EncoderWorkItem(
            index,
            row,
            patches[index],
            rows[index],
            start,
            length,
            stops[index],
            stops[index + 1],
            {"grid_thw": grid},
        )
        for index, ((row, start, length), grid) in enumerate(zip(spans, geometry, strict=True))
    ]


def _spans(
    places: Tensor, rows: Sequence[int], names: Sequence[str], noun: str
) -> list[tuple[int, int, int]]:
    """Each image's batch row, start and length. A video's frames may have text between them."""
    stops = list(accumulate(rows))
    if stops[-1] != len(places):
        index = _first_misfit(places, stops, noun == "video")
        relation = "fewer" if len(places) < stops[-1] else "more"
        raise ValueError(
            f"{names[index]} has {rows[index]} feature rows, but input_ids has {relation} {noun} tokens "
            f"for it: {len(places)} in all, for {stops[-1]} rows"
        )
    firsts = places[[stop - count for stop, count in zip(stops, rows, strict=True)]].tolist()
    lasts = places[[stop - 1 for stop in stops]].tolist()
    for name, count, (row, _), (last_row, _) in zip(names, rows, firsts, lasts, strict=True):
        if row != last_row:
            raise ValueError(
                f"{name} has {count} feature rows, but its row of input_ids has fewer {noun} tokens"
            )
    return [(row, first, last - first + 1) for (row, first), (_, last) in zip(firsts, lasts, strict=True)]


def _first_misfit(places: Tensor, stops: Sequence[int], may_have_gaps: bool) -> int:
    """The first image whose tokens are not one run of placeholders, or several whole ones."""
    steps = places.diff(dim=0)
    ends = [*((steps[:, 0] != 0) | (steps[:, 1] != 1)).nonzero().add(1).flatten().tolist(), len(places)]
    known = set(ends)
    misfits = (
        index
        for index, stop in enumerate(stops)
        if stop not in known or not (may_have_gaps or ends[index] == stop)
    )
    return next(misfits, len(stops) - 1)
