"""This tower adds learned positions, and may hand the decoder the features of inner blocks too.

Those travel beside the last block's, in further columns of the same rows.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPooling

from hyper_parallel.distributed.encoder_parallel.bucket import Bucket
from hyper_parallel.distributed.encoder_parallel.contracts import EncoderWorkItem
from hyper_parallel.distributed.weights.parameters import shadowed
from hyper_parallel.models.qwen2_vl.adapter.tower import TowerAdapter


class DeepstackTowerAdapter(TowerAdapter):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        indexes = getattr(self._tower, "deepstack_visual_indexes", ())
        # In the order of the blocks, as the tower gives their features.
        self._inner = [indexes.index(block) for block in range(self._config.depth) if block in indexes]
        self._output_class: Any = None

    def project(self, hidden: Tensor, item: EncoderWorkItem | None) -> Tensor:
        mergers = [self._tower.merger, *(self._tower.deepstack_merger_list[index] for index in self._inner)]
        columns = (hidden if item else hidden[:0]).tensor_split(len(mergers), 1)
        return torch.cat(
            [merger(each.contiguous()) for merger, each in zip(mergers, columns, strict=True)], 1
        )

    def cut_decoder_inputs(self, inputs: dict[str, Any], cut: Callable[[Tensor], Tensor]) -> dict[str, Any]:
        if not (features := inputs.get("deepstack_visual_embeds")):
            return inputs
        mask, rows = inputs["visual_pos_masks"], torch.cat(features, 1)
        by_token, own = (
            rows.new_zeros(*mask.shape, rows.shape[1]).masked_scatter(mask[..., None], rows),
            cut(mask),
        )
        own_features = list(cut(by_token)[own].tensor_split(len(features), 1))
        return inputs | {"visual_pos_masks": own, "deepstack_visual_embeds": own_features}

    def _for_segments(self, grids: Tensor, own: Tensor, bucket: Bucket) -> dict[str, Any]:
        from transformers.vision_utils import get_vision_interpolation_indices_and_weights

        indices, weights = get_vision_interpolation_indices_and_weights(
            grids,
            num_grid_per_side=self._tower.num_grid_per_side,
            mode=self._tower.interpolation_mode,
            align_corners=self._tower.interpolation_align_corners,
            spatial_merge_size=self._config.spatial_merge_size,
        )
        learned = {"interp_indices": indices[own], "interp_weights": weights[own]}
        return super()._for_segments(grids, own, bucket) | learned

    def _before_the_merger(self, packed: Tensor, grids: Tensor, options: dict[str, Any]) -> Tensor:
        unmerged = [torch.nn.Identity()] * len(getattr(self._tower, "deepstack_merger_list", ()))
        with shadowed(self._tower, {"merger": torch.nn.Identity(), "deepstack_merger_list": unmerged}):
            output = self._tower_forward(packed, grids, return_dict=True, **options)
        self._output_class = type(output)
        return torch.cat([output.pooler_output, *output.get("deepstack_features", ())], 1)

    def _as_output(self, rows: Any) -> BaseModelOutputWithPooling:
        last, *inner = rows.tensor_split(1 + len(self._inner), 1)
        has_inner = hasattr(self._tower, "deepstack_merger_list")
        return self._output_class(pooler_output=last, **{"deepstack_features": inner} if has_inner else {})
