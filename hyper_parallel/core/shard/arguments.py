"""Walking the nested arguments of a call."""

import functools
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from hyper_parallel.core.shard.dtensors import shard_of, token_of

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Found = TypeVar("Found")

_SIMPLE = frozenset({int, float, bool, str, type(None), type(...), torch.dtype, torch.Size})


def unwrap(values: Iterable[Any], key: list[Any], tensors: list[Tensor]) -> list[Any]:
    """`values` with local tensors for DTensors, in one quick pass.

    Adds to `key` all but the tensors' values, and to `tensors` each tensor, in the order of `tensors_in`.
    """
    unwrapped = []
    for value in values:
        kind = type(value)
        if kind in _SIMPLE:
            key += (kind, value)
        elif isinstance(value, DTensor):
            key.append(token_of(value))
            tensors.append(value)
            value = shard_of(value)
        elif kind is tuple or kind is list:
            key += (kind, len(value))
            value = kind(unwrap(value, key, tensors))
        elif kind is slice:
            key.append(slice)
            unwrap((value.start, value.stop, value.step), key, [])
        elif isinstance(value, Tensor):
            key += (Tensor, value.shape, value.stride(), value.dtype, value.device)
            tensors.append(value)
        elif isinstance(value, tuple | list | dict):
            key.append(cache_key(value))
            value = map_tensors(functools.partial(_unwrap_one, key=key, tensors=tensors), value)
        else:
            key.append(cache_key(value))
        unwrapped.append(value)
    return unwrapped


def _unwrap_one(tensor: Tensor, key: list[Any], tensors: list[Tensor]) -> Tensor:
    return unwrap([tensor], key, tensors)[0]


def instances_in(kind: type[Found], value: Any) -> Iterator[Found]:
    if isinstance(value, kind):
        yield value
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from instances_in(kind, item)


tensors_in: Callable[[Any], Iterator[Tensor]] = functools.partial(instances_in, Tensor)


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
        return Tensor, value.shape, value.stride(), value.dtype
    if isinstance(value, tuple | list):
        return type(value), *map(cache_key, value)
    if isinstance(value, dict):
        return dict, *map(cache_key, value.items())
    if isinstance(value, slice):
        return slice, cache_key((value.start, value.stop, value.step))
    kind: Any = type(value)
    return kind, value if isinstance(value, Hashable) else repr(value)
