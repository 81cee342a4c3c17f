"""Runs transformers' own tower on a rank's images, stopping before the merger."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPooling

from hyper_parallel.distributed.encoder_parallel.contracts import Encode, EncoderSegment, EncoderWorkItem
from hyper_parallel.distributed.parameters import shadowed
from hyper_parallel.models.qwen2_5_vl.adapter.images import parse_images


class TowerAdapter:
    input_fields: tuple[str, ...] = ("pixel_values", "image_grid_thw")

    def __init__(self, model: Any) -> None:
        if not hasattr(model.base_model, "visual"):
            raise ValueError(f"{type(model).__name__} has no vision tower")
        self._tower = model.base_model.visual
        self._tower_forward = self._tower.forward
        self._config = model.config.vision_config
        self._image_token_id = model.config.image_token_id
        self.head_counts: Mapping[str, int] = dict.fromkeys(("query", "key", "value"), self._config.num_heads)
        self.patch_alignment: int = self._config.spatial_merge_size**2

    def validate_training(self, options: Mapping[str, Any]) -> None:
        if (encoder_cp := options.get("encoder_cp", 1)) != 1:
            raise NotImplementedError(f"encoder_cp={encoder_cp}: this tower runs on whole images only")

    def parse_images(self, batch: Mapping[str, Any]) -> list[EncoderWorkItem]:
        return parse_images(batch, self._config.spatial_merge_size, self._image_token_id)

    def cost(self, item: EncoderWorkItem) -> int:
        """Multiplications, over the hidden size. A patch attends to its frame or to its window."""
        config = self._config
        _, height, width = item.metadata["grid_thw"]
        window = config.window_size // config.patch_size
        full_blocks = sum(block in config.fullatt_block_indexes for block in range(config.depth))
        keys = full_blocks * height * width + (config.depth - full_blocks) * min(height, window) * min(
            width, window
        )
        linear = config.depth * (4 * config.hidden_size + 3 * config.intermediate_size)
        return item.sequence_length * (linear + 2 * keys)

    def encode_local(self, inputs: Mapping[str, Any], segments: Sequence[EncoderSegment]) -> Tensor:
        pixels, all_grids = inputs["pixel_values"], inputs["image_grid_thw"]
        items = [segment.item for segment in segments if segment.item]
        if items:
            packed = torch.cat([pixels[item.payload_start : item.payload_stop] for item in items])
            grids = [item.metadata["grid_thw"] for item in items]
        else:  # zeros made from the pixels, so that this rank joins the sum of their gradients
            packed = pixels[:0].sum(0).repeat(self.patch_alignment, 1)
            grids = [(1, self._config.spatial_merge_size, self._config.spatial_merge_size)]
        # The tower undoes its window order on what the merger returns, a row for each block of patches.
        with shadowed(
            self._tower, {"merger": lambda hidden: hidden.unflatten(0, (-1, self.patch_alignment)).flatten(1)}
        ):
            blocks = self._tower_forward(packed, all_grids.new_tensor(grids), return_dict=True).pooler_output
        return blocks.reshape(len(packed), -1)

    def project(self, hidden: Tensor, item: EncoderWorkItem | None) -> Tensor:
        return self._tower.merger(hidden if item else hidden[:0])

    def route(self, encode: Encode) -> None:
        # At the tower, which is the one place that images, videos and generation all pass.
        self._encode = encode
        self._tower.forward = self._dealt_forward

    def _dealt_forward(
        self, hidden_states: Tensor, grid_thw: Tensor, **kwargs: Any
    ) -> BaseModelOutputWithPooling:
        features = self._encode({"pixel_values": hidden_states, "image_grid_thw": grid_thw})
        rows: Any = torch.cat([rows for _, rows in features])
        return BaseModelOutputWithPooling(pooler_output=rows)
