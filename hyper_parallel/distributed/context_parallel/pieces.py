"""How one call's sequence lies on the cp ranks."""

from dataclasses import dataclass

from torch import Tensor
from torch.distributed import ProcessGroup

from hyper_parallel.core.cuts import padded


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

    def own_part(self, by_token: Tensor, dim: int) -> Tensor:
        """With the padding. One position may stand for all, as it would broadcast."""
        shape, own = list(by_token.shape), self.own
        shape[dim] = self.length
        return padded(by_token.expand(shape).narrow(dim, own.start, len(own)), self.size, dim)
