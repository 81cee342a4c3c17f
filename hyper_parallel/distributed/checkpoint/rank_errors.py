"""Work that may fail on one rank, after which no other must wait for it or go on as if it had not."""

import pickle
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

Result = TypeVar("Result")
Gather = Callable[[Any], list[Any]]


def world() -> tuple[int, int]:
    """This rank and the number of ranks, also where there is no process group."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def from_all_ranks(value: Result) -> list[Result]:
    values = [value] * world()[1]
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def on_each_rank(work: Callable[[], Result], gather: Gather = from_all_ranks) -> Result:
    """This rank's result. If `work` raises on any rank, it raises on all."""
    try:
        result = work()
    except Exception as error:
        gather((world()[0], _portable(error)))
        raise
    for rank, failure in filter(None, gather(None)):
        failure.add_note(f"raised on rank {rank}")
        raise failure
    return result


def on_first_rank(work: Callable[[], Result]) -> Result:
    """The first rank's result or error, on all."""
    results: list[Any] = from_all_ranks(on_each_rank(lambda: work() if world()[0] == 0 else None))
    return results[0]


def _portable(error: Exception) -> Exception:
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
