"""Attention over images whose patches lie on several ranks: they trade patches for heads, and back."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup

from hyper_parallel.core.collectives import exchange
from hyper_parallel.core.cuts import cut_evenly
from hyper_parallel.distributed.encoder_parallel.contracts import EncoderSegment

# The key under which `encode_local` finds the bucket among its inputs, where the images are cut.
BUCKET = "bucket"


@dataclass(frozen=True)
class Bucket:
    """With the ranks' packed calls laid end to end, `rows` are the real patches, image after image."""

    group: ProcessGroup
    rows: Tensor

    @classmethod
    def of(
        cls, group: ProcessGroup, calls: Sequence[Sequence[EncoderSegment]], device: torch.device
    ) -> "Bucket":
        size = sum(segment.local_padded_length for segment in calls[0])
        rows = [
            torch.arange(segment.local_valid_length) + seat * size + segment.packed_offset
            for segments in zip(*calls, strict=True)
            for seat, segment in enumerate(segments)
        ]
        return cls(group, torch.cat(rows).to(device))

    def reordered(self, order: Tensor) -> "Bucket":
        """For a tower that attends to its patches in another order, such as window by window."""
        return replace(self, rows=self.rows[order])

    def attend(self, inputs_HN3D: Tensor, lengths: Sequence[int], scaling: float, dropout: float) -> Tensor:
        """As `attend_within`, in two collectives for any number of images. Padding gets zeros."""
        seats, size = self.group.size(), inputs_HN3D.shape[1]
        heads = [len(share) for share in cut_evenly(range(len(inputs_HN3D)), seats)]
        own = [heads[self.group.rank()]] * seats
        arrived = exchange(inputs_HN3D, heads, own, self.group).unflatten(0, (seats, own[0]))
        patches = arrived.transpose(0, 1).flatten(1, 2).index_select(1, self.rows)
        output = attend_within(patches, lengths, scaling, dropout)
        packed = output.new_zeros(own[0], seats * size, output.shape[-1]).index_copy(1, self.rows, output)
        return exchange(
            packed.unflatten(1, (seats, size)).transpose(0, 1).flatten(0, 1), own, heads, self.group
        )


def attend_within(inputs_HN3D: Tensor, lengths: Sequence[int], scaling: float, dropout: float) -> Tensor:
    """Each run of patches sees itself alone. The third dimension holds queries, keys and values."""
    if not len(inputs_HN3D):  # more ranks than heads
        return inputs_HN3D[:, :, 2]
    alike = [(length, len(list(runs))) for length, runs in groupby(lengths)]
    outputs = []
    for (length, count), runs in zip(alike, inputs_HN3D.split([a * b for a, b in alike], 1), strict=True):
        query, key, value = runs.unflatten(1, (count, length)).unbind(3)
        outputs.append(
            F.scaled_dot_product_attention(query, key, value, None, dropout, scale=scaling).flatten(1, 2)
        )
    return torch.cat(outputs, 1)
