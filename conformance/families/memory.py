"""Refuses a reference that this machine can't hold, before any of it is allocated."""

import functools
import os
from pathlib import Path

from conformance.families.reference import count_weights
from conformance.families.subject import Subject
from conformance.findings import Refusal

# In float64 copies of the weights: those of the judge and of what the ranks split, and each rank's own.
# Gradients and momentum add to them. The sums are the library's measured peaks at tp=2.
_COPIES = dict.fromkeys(("backward", "precision"), (13, 2)) | dict.fromkeys(
    ("step", "dropout", "checkpoint"), (18, 3)
)
_LEAST_COPIES = (6, 2)
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@functools.lru_cache(maxsize=8)
def require_memory(subject: Subject, world_size: int, check: str = "forward") -> None:
    weights, (shared, on_a_rank) = count_weights(subject), _COPIES.get(check, _LEAST_COPIES)
    needed, present = weights * 8 * (shared + on_a_rank * world_size), machine_memory()
    if needed > present:
        raise Refusal(
            f"{weights:,} weights on {world_size} ranks need about {needed / 2**30:,.1f} GiB, "
            f"and this machine has {present / 2**30:,.1f} GiB{way_to_shrink(subject)}"
        )


def way_to_shrink(subject: Subject) -> str:
    return "; --hp-shrink judges a small model of its config" if subject.checkpoint else ""


@functools.cache
def machine_memory() -> int:
    limits = [path.read_text().strip() for path in map(Path, _CONTAINER_LIMITS) if path.exists()]
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([physical, *(int(limit) for limit in limits if limit.isdecimal())])
