"""Which attention heads each rank computes. Pure arithmetic."""

import math
from dataclasses import dataclass

from hyper_parallel.core.cuts import cut_evenly


@dataclass(frozen=True)
class HeadShare:
    """A rank's query heads, and the key/value head for each run of `group_size` of them.

    An idle rank has no head of its own. It computes the first one, because attention modules can't run
    with none, and its result is dropped.
    """

    queries: range
    keys: tuple[int, ...]
    idle: bool = False

    @property
    def group_size(self) -> int:
        return len(self.queries) // len(self.keys)


def deal_heads(query_heads: int, key_heads: int, ranks: int) -> list[HeadShare]:
    group = query_heads // key_heads
    if query_heads % ranks == 0:
        shares = cut_evenly(range(query_heads), ranks)
    elif key_heads >= ranks:  # whole groups, so that no key/value head is computed or cached twice
        shares = [
            range(keys.start * group, keys.stop * group) for keys in cut_evenly(range(key_heads), ranks)
        ]
    else:
        shares = [
            share
            for key, team in enumerate(cut_evenly(range(ranks), key_heads))
            for share in cut_evenly(range(key * group, (key + 1) * group), len(team))
        ]
    return [_with_keys(share, group) if share else HeadShare(range(1), (0,), idle=True) for share in shares]


def _with_keys(queries: range, group: int) -> HeadShare:
    """Attention needs equal runs. Where a share cuts through groups, key heads repeat to make them equal."""
    keys = [query // group for query in queries]
    run = math.gcd(*(keys.count(key) for key in set(keys)))
    return HeadShare(queries, tuple(keys[::run]))
