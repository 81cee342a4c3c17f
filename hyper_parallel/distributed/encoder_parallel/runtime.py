"""Runs the tower with its work shared among the cp x tp ranks, and hands them the features."""

from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from hyper_parallel.core.collectives import fan_out, join_shards, scale_gradient
from hyper_parallel.distributed.common.agreement import Claim, agree
from hyper_parallel.distributed.common.topology import Topology
from hyper_parallel.distributed.encoder_parallel import planner
from hyper_parallel.distributed.encoder_parallel.bucket import BUCKET, Bucket
from hyper_parallel.distributed.encoder_parallel.contracts import (
    EncoderAdapter,
    EncoderFeature,
    EncoderParallelAdapterSpec,
    EncoderSegment,
    EncoderWorkItem,
)

_TEAM = ("cp", "tp")


def bind(spec: EncoderParallelAdapterSpec, model: nn.Module, encoder_cp: int) -> EncoderAdapter:
    """The tower's own attention would take a segment for a whole image, and give no error."""
    if encoder_cp > 1:
        if (kind := spec.replacement_attention_type) is None:
            raise NotImplementedError(f"encoder_cp={encoder_cp}: this tower runs on whole images only")
        blocks = {
            name: each for name, each in model.named_modules() if fnmatchcase(name, spec.attention_pattern)
        }
        if not blocks or not all(isinstance(block, kind) for block in blocks.values()):
            raise ValueError(
                f"encoder_cp={encoder_cp} needs an entry that replaces "
                f"{spec.attention_pattern} by {kind.__name__}"
            )
    return spec.bind(model)


def feature_rows(segment: EncoderSegment) -> range:
    """Those of its image's that a segment becomes."""
    if not (item := segment.item):
        return range(0)
    start, stop = segment.local_start, segment.local_start + segment.local_valid_length
    return range(*(patches * item.output_rows // item.sequence_length for patches in (start, stop)))


@dataclass
class EncoderRuntime:
    """`has_agreed` is set for a call whose ranks are known to have the same, sound batch."""

    adapter: EncoderAdapter
    topology: Topology
    encoder_cp: int
    has_agreed: bool = False

    def __post_init__(self) -> None:
        self._team = self.topology.neighbours(self.topology.size(*_TEAM))
        self._bucket = self.topology.neighbours(self.encoder_cp)

    def encode(self, batch: Mapping[str, Any]) -> list[EncoderFeature]:
        """Each image's features, in the batch's order. All ranks of the team pass the same batch."""
        if not (items := self._agreed_items(batch)):
            return []
        team = self._team and self._team.get_group()
        rank, ranks = (team.rank(), team.size()) if team else (0, 1)
        adapter, seats, context = self.adapter, self.encoder_cp, self.topology.size("cp")
        plan = planner.plan_segments(
            items, ranks, cost=adapter.cost, encoder_cp=seats, alignment=adapter.patch_alignment
        )
        # Gradients are averaged over cp, but the tower's are parts of a sum. So in here they count cp times.
        inputs: dict[str, Any] = {
            name: scale_gradient(fan_out(batch[name], team), 1 / context) if team else batch[name]
            for name in adapter.input_fields
        }
        if self._bucket and not plan[rank][0].is_dummy:
            first = rank - rank % seats
            inputs[BUCKET] = Bucket.of(
                self._bucket.get_group(), plan[first : first + seats], self.topology.device
            )
        hidden = adapter.encode_local(inputs, plan[rank])
        rows = torch.cat([self._project(hidden, segment) for segment in plan[rank]])
        if team:
            counts = [sum(len(feature_rows(segment)) for segment in call) for call in plan]
            rows = join_shards(scale_gradient(rows, context), 0, counts, team)

        segments = [segment for call in plan for segment in call if segment.item]
        pieces: dict[EncoderWorkItem | None, list[Tensor]] = {item: [] for item in items}
        lengths = [len(feature_rows(segment)) for segment in segments]
        for segment, piece in zip(segments, rows.split(lengths), strict=True):
            pieces[segment.item].append(piece)
        return [(item, torch.cat(pieces[item]) if seats > 1 else pieces[item][0]) for item in items]

    def _agreed_items(self, batch: Mapping[str, Any]) -> list[EncoderWorkItem]:
        if self.has_agreed:
            return self.adapter.parse_images(batch)
        pixels = batch.get(self.adapter.input_fields[0])
        claim = Claim([batch], sketched=[] if pixels is None else [pixels])
        return agree(self.topology, "images", lambda: (self.adapter.parse_images(batch), claim), axes=_TEAM)[
            0
        ]

    def _project(self, hidden: Tensor, segment: EncoderSegment) -> Tensor:
        length = 0 if segment.is_dummy else segment.local_valid_length
        return self.adapter.project(hidden.narrow(0, segment.packed_offset, length), segment.item)
