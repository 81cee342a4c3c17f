"""Sends each feature row to the ranks whose decoder tokens can take it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from hyper_parallel.core.collectives import exchange, fan_out
from hyper_parallel.distributed.encoder_parallel.contracts import EncoderSegment, EncoderWorkItem


@dataclass(frozen=True)
class Delivery:
    """`items` have their spans in the decoder's sequence, of which each rank holds its run in `tokens`."""

    items: Sequence[EncoderWorkItem]
    tokens: Sequence[range]

    def send(self, own: Tensor, plan: Sequence[Sequence[EncoderSegment]], group: ProcessGroup) -> Tensor:
        """As `join_shards` of all ranks' feature rows, with NaN in those that this rank doesn't need."""
        places = [self._places(call) for call in plan]
        sent = [_within(places[group.rank()], tokens) for tokens in self.tokens]
        received = [_within(each, self.tokens[group.rank()]) for each in places]
        return _JoinWantedRows.apply(own, sent, received, group)

    def _places(self, call: Sequence[EncoderSegment]) -> Tensor:
        """The first and the last position that each feature row can have, as text may lie in its span."""
        by_id, places = {item.item_id: item for item in self.items}, []
        for item, rows in ((by_id[each.item.item_id], feature_rows(each)) for each in call if each.item):
            first = torch.arange(rows.start, rows.stop, device="cpu") + item.decoder_token_start
            places.append(torch.stack([first, first + item.decoder_token_length - item.output_rows], 1))
        return torch.cat(places) if places else torch.zeros(0, 2, dtype=torch.long, device="cpu")


def feature_rows(segment: EncoderSegment) -> range:
    """Those of its image's that a segment becomes."""
    if not (item := segment.item):
        return range(0)
    start, stop = segment.local_start, segment.local_start + segment.local_valid_length
    return range(*(patches * item.output_rows // item.sequence_length for patches in (start, stop)))


def _within(places: Tensor, tokens: range) -> Tensor:
    return (places[:, 1] >= tokens.start) & (places[:, 0] < tokens.stop)


class _JoinWantedRows(torch.autograd.Function):
    """Backward: keeps the own slice. The cut of the sequence has made the gradient whole on all ranks."""

    @staticmethod
    def forward(
        ctx: Any, own: Tensor, sent: list[Tensor], received: list[Tensor], group: ProcessGroup
    ) -> Tensor:
        ctx.own_slice, ctx.group = (0, sum(map(len, received[: group.rank()])), len(own)), group
        outgoing = own[torch.cat([mask.nonzero()[:, 0] for mask in sent]).to(own.device)]
        arrived = exchange(outgoing, _counts(sent), _counts(received), group)
        wanted = torch.cat(received).to(own.device)
        rows = own.new_full((len(wanted), *own.shape[1:]), torch.nan)
        rows[wanted] = arrived
        return rows

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return fan_out(gradient, ctx.group).narrow(*ctx.own_slice), None, None, None


def _counts(masks: Sequence[Tensor]) -> list[int]:
    return [int(mask.sum()) for mask in masks]
