"""Keys and values travel round the ranks, and each rank merges what its own queries make of them.

Nothing of the other ranks is kept for the backward pass, which goes round again.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.distributed import ProcessGroup

from hyper_parallel.distributed.context_parallel.masks import Mask, Tiles, in_tiles
from hyper_parallel.distributed.context_parallel.pieces import Pieces

# Scores exist for this many queries and keys at a time.
_TILE = 512


@torch.compiler.disable
def attend_in_a_ring(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Mask,
    pieces: Pieces,
    scaling: float,
    dropout: float,
    *,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Tensors are (batch, heads, own tokens, head size), with any number of heads. `sinks` are by head."""
    seed = int(torch.randint(2**62, (), device="cpu")) if dropout else 0
    keys = [tile for rank in range(pieces.group.size()) for tile in in_tiles(pieces.of(rank), _TILE)]
    tiling = _Tiling(
        mask, mask.tiles(in_tiles(pieces.own, _TILE), keys), pieces, scaling, softcap, dropout, seed
    )
    grouped = query.unflatten(1, (key.shape[1], -1))
    sinks = None if sinks is None else sinks.view(key.shape[1], -1, 1, 1).to(_working_dtype(query))
    return _Ring.apply(grouped, torch.cat([key, value], -1).unsqueeze(2), sinks, tiling).flatten(1, 2)


@dataclass(frozen=True)
class _Tile:
    """`rows` and `columns` index the tokens of the queries and of the visitors.

    `slope` is that of the scores by the products of queries and keys.
    """

    rows: tuple[Any, ...]
    columns: tuple[Any, ...]
    query: Tensor
    key: Tensor
    value: Tensor
    scores: Tensor
    slope: Tensor | float
    kept: Tensor | float


@dataclass(frozen=True)
class _Tiling:
    mask: Mask
    seen: Tiles
    pieces: Pieces
    scaling: float
    softcap: float | None
    dropout: float
    seed: int

    def tiles(self, query: Tensor, visitors: Tensor, step: int) -> Iterator[_Tile]:
        """Those in which some query sees some key."""
        group, dtype = self.pieces.group, _working_dtype(query)
        own, theirs = self.pieces.own, self.pieces.of((group.rank() - step) % group.size())
        for queries, keys in product(in_tiles(own, _TILE), in_tiles(theirs, _TILE)):
            if (queries, keys) not in self.seen:
                continue
            rows = (..., slice(queries.start - own.start, queries.stop - own.start), slice(None))
            columns = (..., slice(keys.start - theirs.start, keys.stop - theirs.start), slice(None))
            asking = query[rows].to(dtype)
            key, value = visitors[columns].to(dtype).tensor_split([query.shape[-1]], -1)
            scores, slope = self._scores(asking @ key.mT)
            if not self.seen[queries, keys]:
                scores.add_(self.mask.block(queries, keys, dtype).unsqueeze(1))
            yield _Tile(rows, columns, asking, key, value, scores, slope, self._kept(scores, queries, keys))

    def _scores(self, products: Tensor) -> tuple[Tensor, Tensor | float]:
        if self.softcap is None:
            return products.mul_(self.scaling), self.scaling
        squashed = products.mul_(self.scaling / self.softcap).tanh_()
        return squashed * self.softcap, (1 - squashed.square()) * self.scaling

    def _kept(self, scores: Tensor, queries: range, keys: range) -> Tensor | float:
        """Dropout's factors, the same in both passes."""
        if not self.dropout:
            return 1.0
        generator = torch.Generator(scores.device)
        generator.manual_seed(self.seed + queries.start * self.pieces.length + keys.start)
        kept = torch.empty_like(scores).bernoulli_(1 - self.dropout, generator=generator)
        return kept / (1 - self.dropout) if self.dropout < 1 else kept


class _Ring(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, own: Tensor, sinks: Tensor | None, tiling: _Tiling) -> Tensor:
        output = query.new_zeros(
            (*query.shape[:-1], own.shape[-1] - query.shape[-1]), dtype=_working_dtype(query)
        )
        # Finite, so that a query which sees no key gives zeros.
        log_total = torch.full_like(output[..., :1], torch.finfo(output.dtype).min)
        if sinks is not None:  # a sink is a key that every query sees, with a value of zeros
            log_total = log_total.maximum(sinks)
        with torch.autocast(query.device.type, enabled=False):
            for step, visitors in enumerate(_round_trip(own, tiling.pieces.group)):
                for tile in tiling.tiles(query, visitors, step):
                    before = log_total[tile.rows]
                    after = before.logaddexp(tile.scores.logsumexp(-1, keepdim=True))
                    weights = tile.scores.sub_(after).exp_().mul_(tile.kept)
                    output[tile.rows].mul_((before - after).exp()).add_(weights @ tile.value)
                    before.copy_(after)
        output = output.to(query.dtype)
        ctx.save_for_backward(query, own, sinks, output, log_total)
        ctx.tiling = tiling
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor | None, None]:
        (query, own, sinks, output, log_total), tiling = ctx.saved_tensors, ctx.tiling
        gradient = gradient.to(log_total.dtype)
        along_output = (gradient * output).sum(-1, keepdim=True)
        of_query, of_visitors = (torch.zeros_like(each, dtype=gradient.dtype) for each in (query, own))
        with torch.autocast(query.device.type, enabled=False):
            for step, visitors in enumerate(_round_trip(own, tiling.pieces.group)):
                for tile in tiling.tiles(query, visitors, step):
                    weights = tile.scores.sub_(log_total[tile.rows]).exp_()
                    of_weights = (gradient[tile.rows] @ tile.value.mT).mul_(tile.kept)
                    of_scores = of_weights.sub_(along_output[tile.rows]).mul_(weights).mul_(tile.slope)
                    of_query[tile.rows] += of_scores @ tile.key
                    of_key, of_value = (
                        of_scores.mT @ tile.query,
                        (weights * tile.kept).mT @ gradient[tile.rows],
                    )
                    of_visitors[tile.columns] += torch.cat([of_key, of_value], -1).sum(2, keepdim=True)
                # It follows its keys, and is home after the last step.
                of_visitors = _pass_on(of_visitors, tiling.pieces.group)()
        of_sinks = None
        if sinks is not None:
            of_sinks = -((sinks - log_total).exp() * along_output).sum_to_size(sinks.shape)
        return of_query.to(query.dtype), of_visitors.to(own.dtype), of_sinks, None


def _working_dtype(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _round_trip(own: Tensor, group: ProcessGroup) -> Iterator[Tensor]:
    """Every rank's tensor, the own one first. The next is on its way while the caller works."""
    visitors = own
    for _ in range(group.size() - 1):
        arrival = _pass_on(visitors, group)
        try:
            yield visitors
        finally:  # a transfer that an error left behind would block the group
            visitors = arrival()
    yield visitors


def _pass_on(tensor: Tensor, group: ProcessGroup) -> Callable[[], Tensor]:
    """Starts to send to the next rank. The result waits for the previous rank's tensor."""
    sent, rank = tensor.contiguous(), group.rank()
    arriving = torch.empty_like(sent)
    transfers = dist.batch_isend_irecv(
        [
            dist.P2POp(dist.isend, sent, group=group, group_peer=(rank + 1) % group.size()),
            dist.P2POp(dist.irecv, arriving, group=group, group_peer=(rank - 1) % group.size()),
        ]
    )

    def wait() -> Tensor:
        for transfer in transfers:
            transfer.wait()
        return arriving

    return wait
