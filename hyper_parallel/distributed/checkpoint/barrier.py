"""Makes sure that every rank has made a call, before any enters a collective that the others never join."""

import logging
import time
from typing import Any

import torch.distributed as dist

from hyper_parallel.distributed.checkpoint.rank_errors import world

# In seconds. The first rank alone is the usual mistake. Others may be waiting while it evaluates or logs.
NOTICE_AFTER, LIMIT_FOR_THE_FIRST_ALONE, LIMIT = 10.0, 30.0, 1800.0

_logger = logging.getLogger(__name__)


def require_all_ranks(call: str) -> None:
    """Counts arrivals in the store, so the process group stays usable whatever the others are doing."""
    rank, size = world()
    if size == 1:
        return
    group: Any = dist.group.WORLD
    store, key = group.get_group_store(), f"hyper_parallel/{call}/{size}"
    count, start, has_told = store.add(key, 1), time.monotonic(), False
    complete = count + -count % size
    try:
        while (count := store.add(key, 0)) < complete:
            waited, present = time.monotonic() - start, count % size
            message = (
                f"every rank has to call {call}, but after {waited:.0f} s only {present} of {size} have; "
                "don't put it under `if rank == 0`, and if a rank is just slow, put a barrier before it"
            )
            if waited > (LIMIT_FOR_THE_FIRST_ALONE if (rank, present) == (0, 1) else LIMIT):
                if _withdraw(store, key, complete):
                    raise RuntimeError(message)
            elif waited > NOTICE_AFTER and not has_told:
                has_told = True
                _logger.warning("rank %d is waiting: %s", rank, message)
            time.sleep(min(waited / 10, 0.1))
    except KeyboardInterrupt:
        _withdraw(store, key, complete)
        raise


def _withdraw(store: Any, key: str, complete: int) -> bool:
    """So that a later call of all ranks counts from nothing. False if the last rank has come after all."""
    while (count := store.add(key, 0)) < complete:
        if int(store.compare_set(key, str(count), str(count - 1))) == count - 1:
            return True
    return False
