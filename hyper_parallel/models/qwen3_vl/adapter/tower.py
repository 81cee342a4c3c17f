"""This tower adds learned positions, and may hand the decoder the features of inner blocks too.

Those travel beside the last block's, in further columns of the same rows.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPooling

from hyper_parallel.distributed.encoder_parallel.bucket import Bucket
from hyper_parallel.distributed.encoder_parallel.contracts import EncoderWorkItem
from hyper_parallel.distributed.weights.parameters import shadowed
from hyper_parallel.models.qwen2_vl.adapter.tower import TowerAdapter

_FEATURES, _PLACES = "deepstack_visual_embeds", "visual_pos_masks"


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
        if not (features := self.features_by_layer(inputs)):
            return inputs
        own = cut(inputs[_PLACES])
        own_features = cut(torch.cat(features, -1))[own].tensor_split(len(features), 1)
        elsewhere = inputs[_FEATURES][: -len(features)]
        return inputs | {_PLACES: own, _FEATURES: [*elsewhere, *own_features]}

    def prepare_for_stages(self) -> None:
        if self._inner:  # private: how the decoder adds a layer's features
            decoder = self._base.get_decoder()
            vars(decoder)["_deepstack_process"] = partial(_unless_elsewhere, decoder._deepstack_process)

    def layers_fed(self, call: Mapping[str, Any]) -> int:
        return len(self._inner) if self._has_images(call) else 0

    def features_by_layer(self, decoder_inputs: Mapping[str, Any]) -> list[Tensor]:
        places: Any = decoder_inputs.get(_PLACES)
        return [
            rows.new_zeros(*places.shape, rows.shape[1]).masked_scatter(places[..., None], rows)
            for rows in decoder_inputs.get(_FEATURES) or ()
            if rows is not None
        ]

    def fed(self, decoder_inputs: dict[str, Any], features: Sequence[Tensor | None]) -> dict[str, Any]:
        everywhere = torch.ones_like(decoder_inputs["inputs_embeds"][..., 0], dtype=torch.bool)
        rows = [None if each is None else each.flatten(0, 1) for each in features]
        return decoder_inputs | {_PLACES: everywhere, _FEATURES: rows}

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


def _unless_elsewhere(
    add: Callable[..., Tensor], hidden: Tensor, places: Tensor, rows: Tensor | None
) -> Tensor:
    return hidden if rows is None else add(hidden, places, rows)
