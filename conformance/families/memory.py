"""Refuses a reference that this machine can't hold, before any of it is allocated."""

import functools
import os
from pathlib import Path

from conformance.families.reference import count_weights
from conformance.families.subject import Subject
from conformance.findings import Refusal

# Counted in float64 copies of the weights. The judge has the reference, its gradients and the shard map.
_COPIES_IN_JUDGE = 6
_COPIES_ON_A_RANK = 2
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@functools.lru_cache(maxsize=8)
def require_memory(subject: Subject, world_size: int) -> None:
    weights = count_weights(subject)
    needed, present = weights * 8 * (_COPIES_IN_JUDGE + _COPIES_ON_A_RANK * world_size), machine_memory()
    if needed > present:
        raise Refusal(
            f"{weights:,} weights on {world_size} ranks need about {needed / 2**30:,.1f} GiB, "
            f"and this machine has {present / 2**30:,.1f} GiB"
        )


@functools.cache
def machine_memory() -> int:
    limits = [path.read_text().strip() for path in map(Path, _CONTAINER_LIMITS) if path.exists()]
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([physical, *(int(limit) for limit in limits if limit.isdecimal())])
