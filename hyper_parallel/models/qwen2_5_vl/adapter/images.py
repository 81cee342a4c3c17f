"""Finds a batch's images in the flat pixel tensor and in the decoder's tokens."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from hyper_parallel.distributed.encoder_parallel.contracts import EncoderWorkItem


def parse_images(batch: Mapping[str, Any], merge_size: int, image_token_id: int) -> list[EncoderWorkItem]:
    """Without `input_ids`, as in a call of the tower alone, the spans lie end to end in row 0."""
    pixels, grids, input_ids = batch.get("pixel_values"), batch.get("image_grid_thw"), batch.get("input_ids")
    if pixels is None:
        return []
    if grids is None:
        raise ValueError("pixel_values came without image_grid_thw")
    placeholders = None if input_ids is None else (input_ids == image_token_id).nonzero()
    items, patches_before, rows_before = [], 0, 0
    for index, (frames, height, width) in enumerate(grids.tolist()):
        image = f"image {index} (grid {frames} x {height} x {width})"
        if min(frames, height, width) < 1 or height % merge_size or width % merge_size:
            raise ValueError(f"{image} can't be merged in blocks of {merge_size} x {merge_size} patches")
        patches = frames * height * width
        rows, stop = patches // merge_size**2, patches_before + patches
        if stop > len(pixels):
            raise ValueError(f"{image} ends at patch {stop}, but pixel_values has {len(pixels)} rows")
        row, start, length = (
            (0, rows_before, rows) if placeholders is None else _span(placeholders[rows_before:], rows, image)
        )
        geometry = {"grid_thw": (frames, height, width)}
        items.append(
            EncoderWorkItem(index, row, patches, rows, start, length, patches_before, stop, geometry)
        )
        patches_before, rows_before = stop, rows_before + rows
    if patches_before != len(pixels):
        raise ValueError(
            f"pixel_values has {len(pixels)} rows, but image_grid_thw describes {patches_before}"
        )
    return items


def _span(placeholders_left: Tensor, rows: int, image: str) -> tuple[int, int, int]:
    """The batch row, start and length of the next `rows` placeholders."""
    own = placeholders_left[:rows].tolist()
    if len(own) < rows or own[0][0] != own[-1][0]:
        raise ValueError(
            f"{image} has {rows} feature rows, but its row of input_ids has fewer image tokens left"
        )
    (batch_index, first), (_, last) = own[0], own[-1]
    return batch_index, first, last - first + 1
