"""One call's sequence, cut over `cp` and, with `sp`, over `tp`."""

from collections.abc import Callable

from torch import Tensor

from hyper_parallel.core.collectives import join_shards, own_shard, scale_gradient, share_shards
from hyper_parallel.core.cuts import padded
from hyper_parallel.distributed.common.topology import Topology


class Cut:
    """The sequence is padded at its end, so that all ranks hold equally many tokens."""

    def __init__(self, topology: Topology, axes: list[str], documents: Tensor | None) -> None:
        self.topology, self.axes, self.documents = topology, axes, documents
        self.length = 0
        # The decoder's output, where its norm has joined it.
        self.joined: Tensor | None = None
        self.leave_random_branch: Callable[[], None] | None = None

    @property
    def count(self) -> int:
        return self.topology.size(*self.axes)

    @property
    def index(self) -> int:
        """Of this rank's piece."""
        index = 0
        for axis in self.axes:
            index = index * self.topology.size(axis) + self.topology.rank(axis)
        return index

    def apply(self, hidden: Tensor) -> Tensor:
        self.length = hidden.shape[1]
        hidden = padded(hidden, self._share * self.count, dim=1)
        for group in self.topology.groups(*self.axes):
            hidden = own_shard(hidden, 1, [hidden.shape[1] // group.size()] * group.size(), group)
        return scale_gradient(hidden, 1 / self._context_ranks)

    def undo(self, own: Tensor) -> Tensor:
        joined = scale_gradient(own, self._context_ranks)
        for group in self.topology.groups(*reversed(self.axes)):
            joined = join_shards(joined, 1, [joined.shape[1]] * group.size(), group)
        return joined[:, : self.length].contiguous()

    def undo_flat(self, own: Tensor) -> Tensor:
        return self.undo(own.unflatten(0, (-1, self._share))).flatten(0, 1)

    def of_all_ranks(self, own: Tensor) -> Tensor:
        """Joins equally many tokens of each, for work that stays inside the cut."""
        for group in self.topology.groups(*reversed(self.axes)):
            own = share_shards(own, 1, group)
        return own

    @property
    def _share(self) -> int:
        return -(-self.length // self.count)

    @property
    def _context_ranks(self) -> int:
        return self.topology.size("cp") if "cp" in self.axes else 1
