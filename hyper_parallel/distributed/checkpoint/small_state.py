"""The part of a checkpoint that the first rank writes whole: `extra`, and the optimizer's options."""

import copy
import io
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

_WAY_OUT = "keep averaged weights in a copy of the model, and save that as a checkpoint of its own"


def serialised(argument: str, value: Any) -> bytes:
    """Refuses now what could not be loaded later."""
    value = _mapped(_plain, argument, value)
    try:
        torch.save(value, buffer := io.BytesIO())
        torch.load(io.BytesIO(buffer.getvalue()), map_location="cpu", weights_only=True)
    except Exception as error:
        raise ValueError(
            f"{argument} holds something other than numbers, strings, tensors, and lists and dicts of them; "
            "save an object as its state_dict()"
        ) from error
    return buffer.getvalue()


def tensors_in(extra: Any) -> dict[str, tuple[int, ...]]:
    """Their shapes, by their places. Refuses one that is split."""
    shapes = {}

    def note(place: str, value: Any) -> Any:
        if isinstance(_plain(place, value), Tensor):
            shapes[place] = tuple(value.shape)
        return value

    _mapped(note, "extra", extra)
    return shapes


def require_no_stages_own(by_rank: list[dict[str, tuple[int, ...]]]) -> None:
    """Takes each rank's `tensors_in`. Under pp, one stage's tensors are plain, and look whole."""
    for rank, shapes in enumerate(by_rank):
        if lost := [place for place, shape in shapes.items() if by_rank[0].get(place) != shape]:
            raise ValueError(
                f"{lost[0]} of rank {rank} would be lost, since only the first rank's extra is saved; "
                f"{_WAY_OUT}"
            )


def _plain(place: str, value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray) and not value.ndim:
        return value.item()
    if not isinstance(value, DTensor):
        return value
    if not all(placement.is_replicate() for placement in value.placements):
        raise ValueError(
            f"{place} is a DTensor, of which only the first rank's shard would be saved; "
            f"pass its full_tensor(), or {_WAY_OUT}"
        )
    return value.full_tensor().detach()


def _mapped(function: Callable[[str, Any], Any], place: str, value: Any) -> Any:
    """Keeps the containers' classes, such as a scheduler's Counter."""
    if isinstance(value, dict):
        (result := copy.copy(value)).clear()
        for key, each in value.items():
            result[function(place, key)] = _mapped(function, f"{place}[{key!r}]", each)
        return result
    if type(value) in (list, tuple, set):
        return type(value)(_mapped(function, f"{place}[{index}]", each) for index, each in enumerate(value))
    return function(place, value)
