"""Runs the tower with whole images dealt over a group, and gives every rank all the features."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from hyper_parallel.core.collectives import fan_out, join_shards
from hyper_parallel.distributed.encoder_parallel import planner
from hyper_parallel.distributed.encoder_parallel.contracts import (
    EncoderAdapter,
    EncoderFeature,
    EncoderSegment,
)


@dataclass
class EncoderRuntime:
    adapter: EncoderAdapter
    mesh: DeviceMesh

    def encode(self, batch: Mapping[str, Any]) -> list[EncoderFeature]:
        """Each image's features, in the batch's order. All ranks of the group pass the same batch."""
        items = self.adapter.parse_images(batch)
        if not items:
            return []
        group = self.mesh.get_group()
        plan = planner.plan_segments(
            items, group.size(), cost=self.adapter.cost, alignment=self.adapter.patch_alignment
        )
        inputs = {name: fan_out(batch[name], group) for name in self.adapter.input_fields}
        segments = plan[group.rank()]
        hidden = self.adapter.encode_local(inputs, segments)
        own_rows = torch.cat([self._project(hidden, segment) for segment in segments])
        dealt = [[segment.item for segment in packed if segment.item] for packed in plan]
        rows = join_shards(own_rows, 0, [sum(item.output_rows for item in hand) for hand in dealt], group)
        joined = [item for hand in dealt for item in hand]
        features = dict(zip(joined, rows.split([item.output_rows for item in joined]), strict=True))
        return [(item, features[item]) for item in items]

    def _project(self, hidden: Tensor, segment: EncoderSegment) -> Tensor:
        length = 0 if segment.is_dummy else segment.local_valid_length
        return self.adapter.project(hidden.narrow(0, segment.packed_offset, length), segment.item)
