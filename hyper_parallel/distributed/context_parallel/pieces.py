"""How one call's sequence lies on the cp ranks."""

from dataclasses import dataclass

from torch import Tensor
from torch.distributed import ProcessGroup


@dataclass(frozen=True)
class Pieces:
    """Each rank holds `size` tokens in a row. Those past `length` are padding. `ring` forces the ring."""

    group: ProcessGroup
    length: int
    size: int
    ring: bool
    # For packed rows that the mask knows nothing of: the number of each token's document.
    documents: Tensor | None = None

    def of(self, rank: int) -> range:
        """The rank's positions, without the padding."""
        return range(self.length)[rank * self.size : (rank + 1) * self.size]

    @property
    def own(self) -> range:
        return self.of(self.group.rank())
