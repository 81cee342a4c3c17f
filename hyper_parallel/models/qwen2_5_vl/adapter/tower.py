"""In most of this tower's blocks, a patch attends only to its window."""

from typing import Any

import torch
from torch import Tensor

from hyper_parallel.distributed.encoder_parallel.bucket import Bucket
from hyper_parallel.models.qwen2_vl.adapter.tower import TowerAdapter


class WindowedTowerAdapter(TowerAdapter):
    def _keys_seen(self, height: int, width: int) -> int:
        config = self._config
        window = config.window_size // config.patch_size
        full_blocks = sum(block in config.fullatt_block_indexes for block in range(config.depth))
        windowed = (config.depth - full_blocks) * min(height, window) * min(width, window)
        return full_blocks * height * width + windowed

    def _for_segments(self, grids: Tensor, own: Tensor, bucket: Bucket) -> dict[str, Any]:
        """A window may span ranks, so the rows stay in their order until attention has them all."""
        from transformers.vision_utils import get_vision_window_index

        config, unit = self._config, self.patch_alignment
        blocks, edges = get_vision_window_index(
            grids, config.spatial_merge_size, config.window_size, config.patch_size
        )
        order = (blocks[:, None] * unit + torch.arange(unit)).flatten().to(own.device)
        windows = {"window_index": torch.arange(len(own) // unit), "cu_window_seqlens": edges}
        return super()._for_segments(grids, own, bucket.reordered(order)) | windows
