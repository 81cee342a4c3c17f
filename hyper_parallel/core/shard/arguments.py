"""Walking the nested arguments of a call."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any

from torch import Tensor


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def map_tensors(function: Callable[[Any], Any], value: Any) -> Any:
    """`value` with `function` applied to each tensor, in the order of `tensors_in`."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, dict):
        return {name: map_tensors(function, item) for name, item in value.items()}
    if isinstance(value, tuple | list):
        items = [map_tensors(function, item) for item in value]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    return value


def cache_key(value: Any) -> Hashable:
    """Holds the types too, since `True == 1 == 1.0` and only one of them is a dimension."""
    if isinstance(value, Tensor):
        return Tensor, value.shape, value.dtype
    if isinstance(value, tuple | list):
        return type(value), *map(cache_key, value)
    if isinstance(value, dict):
        return dict, *map(cache_key, value.items())
    if isinstance(value, slice):
        return slice, cache_key((value.start, value.stop, value.step))
    kind: Any = type(value)
    return kind, value if isinstance(value, Hashable) else repr(value)
