"""Runs transformers' own tower on a rank's segments, up to the merger. Later Qwen towers build on it."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPooling

from hyper_parallel.core.cuts import padded
from hyper_parallel.distributed.encoder_parallel.bucket import BUCKET, Bucket
from hyper_parallel.distributed.encoder_parallel.contracts import Encode, EncoderSegment, EncoderWorkItem
from hyper_parallel.distributed.weights.parameters import shadowed
from hyper_parallel.models.qwen2_vl.adapter.images import parse_images

_KINDS = {"image": "pixel_values", "video": "pixel_values_videos"}
# The argument by which `generate` hands the model its tower's outputs.
_ENCODED = "mm_encoder_outputs"


class TowerAdapter:
    input_fields: tuple[str, ...] = ("pixel_values", "image_grid_thw")

    def __init__(self, model: Any) -> None:
        if not hasattr(model.base_model, "visual"):
            raise ValueError(f"{type(model).__name__} has no vision tower")
        self._base, self._tower = model.base_model, model.base_model.visual
        self._tower_forward = self._tower.forward
        config = self._config = model.config.vision_config
        self._token_ids = {kind: getattr(model.config, f"{kind}_token_id") for kind in _KINDS}
        self._patch_values = config.in_channels * config.temporal_patch_size * config.patch_size**2
        self.head_counts: Mapping[str, int] = dict.fromkeys(("query", "key", "value"), config.num_heads)
        self.patch_alignment: int = config.spatial_merge_size**2
        width = self._tower.blocks[0].attn.proj.in_features
        weights = sum(each.numel() for each in self._tower.blocks.parameters() if each.ndim == 2)
        self._linear_cost = weights // width
        self._keys_by_size: dict[tuple[int, int], int] = {}

    def validate_training(self, options: Mapping[str, Any]) -> None:
        """Every option runs: ranks beyond the number of heads only skip the attention."""

    def parse_images(self, batch: Mapping[str, Any]) -> list[EncoderWorkItem]:
        kind = batch.get("kind", "image")
        items = parse_images(
            batch, self._config.spatial_merge_size, self._token_ids[kind], kind, self._patch_values
        )
        if not items and batch.get("pixel_values") is not None:  # the model would still enter its tower
            raise ValueError(f"{_KINDS[kind]} is empty; leave it out of a batch that has no {kind}")
        return items

    def cost(self, item: EncoderWorkItem) -> int:
        """Multiplications, over the hidden size."""
        _, height, width = item.metadata["grid_thw"]
        if (height, width) not in self._keys_by_size:  # reading a config is slow
            self._keys_by_size[height, width] = self._keys_seen(height, width)
        return item.sequence_length * (self._linear_cost + 2 * self._keys_by_size[height, width])

    def encode_local(self, inputs: Mapping[str, Any], segments: Sequence[EncoderSegment]) -> Tensor:
        pixels, grids, options = inputs["pixel_values"], inputs["image_grid_thw"], {}
        real = [(each.item, each) for each in segments if each.item]
        if real:
            starts = [item.payload_start + each.local_start for item, each in real]
            # One gather, since the backward pass of each slice would be as large as all the pixels.
            rows = _rows([(start, each) for start, (_, each) in zip(starts, real, strict=True)]).to(
                pixels.device
            )
            packed = pixels.index_select(0, rows.clamp(min=0))
            packed[rows < 0] = 0
            grids = grids.new_tensor([item.metadata["grid_thw"] for item, _ in real])
        else:  # zeros made from the pixels, so that this rank joins the sum of their gradients
            packed, grids = (
                pixels[:0].sum(0).expand(self.patch_alignment, *pixels.shape[1:]),
                self._blank_grid(),
            )
        if bucket := inputs.get(BUCKET):
            corners = grids.prod(1).cumsum(0) - grids.prod(1)
            own = _rows(
                [(at + each.local_start, each) for at, (_, each) in zip(corners.tolist(), real, strict=True)]
            )
            options = self._for_segments(grids, own.clamp(min=0).to(grids.device), bucket)
        return self._before_the_merger(packed.contiguous(), grids, options)

    def project(self, hidden: Tensor, item: EncoderWorkItem | None) -> Tensor:
        return self._tower.merger(hidden if item else hidden[:0])

    def route(self, encode: Encode) -> None:
        # At the tower, which is the one place that images, videos and generation all pass.
        self._encode = encode
        self._tower.forward = self._dealt_forward

    def by_kind(self, call: Mapping[str, Any]) -> list[dict[str, Any]]:
        return [
            {
                "kind": kind,
                "pixel_values": call.get(field),
                "image_grid_thw": call.get(f"{kind}_grid_thw"),
                "input_ids": call.get("input_ids"),
            }
            for kind, field in _KINDS.items()
        ]

    def blank(self) -> dict[str, Any]:
        grid = self._blank_grid()
        pixels = torch.zeros(self.patch_alignment, self._patch_values, device=grid.device)
        return {"pixel_values": pixels, "image_grid_thw": grid}

    def run_tower(self, kind: int, batch: Mapping[str, Any]) -> tuple[Any, Tensor]:
        name = f"get_{list(_KINDS)[kind]}_features"
        pixels, grids = (batch[field].to(self._tower.device) for field in self.input_fields)
        output = getattr(type(self._base), name)(self._base, pixels, grids, return_dict=True)
        return output, output.pooler_output[0]

    @contextmanager
    def serving(self, outputs: Mapping[int, Any]) -> Iterator[None]:
        getters = {}
        for kind, output in outputs.items():
            name = f"get_{list(_KINDS)[kind]}_features"
            # `generate` reads the signature.
            getters[name] = functools.wraps(getattr(self._base, name))(functools.partial(_given, output))
        with shadowed(self._base, getters):
            yield

    def cut_decoder_inputs(self, inputs: dict[str, Any], cut: Callable[[Tensor], Tensor]) -> dict[str, Any]:
        return inputs

    def prepare_for_stages(self) -> None:
        """Nothing: all features enter with the embeddings."""

    def check_call(self, call: Mapping[str, Any]) -> None:
        for batch in self.by_kind(call):
            self.parse_images(batch)
        given = {name for name, value in call.items() if value is not None}
        has_grids = any(f"{kind}_grid_thw" in given for kind in _KINDS)
        if has_grids and "input_ids" in given and not given & {"mm_token_type_ids", "position_ids"}:
            raise ValueError("the positions of images and videos need the processor's mm_token_type_ids")

    def without_images(self, call: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in call.items() if name not in (*_KINDS.values(), _ENCODED)}

    def output_stand_in(self, rows: Sequence[int]) -> BaseModelOutputWithPooling:
        features: Any = torch.zeros(sum(rows), 1, device=self._base.device).split(list(rows))
        return BaseModelOutputWithPooling(pooler_output=features)

    def layers_fed(self, call: Mapping[str, Any]) -> int:
        return 0

    def features_by_layer(self, decoder_inputs: Mapping[str, Any]) -> list[Tensor]:
        return []

    def fed(self, decoder_inputs: dict[str, Any], features: Sequence[Tensor | None]) -> dict[str, Any]:
        return decoder_inputs

    def _has_images(self, call: Mapping[str, Any]) -> bool:
        given = (*map(call.get, _KINDS.values()), *(call.get(_ENCODED) or {}).values())
        return any(each is not None for each in given)

    def _keys_seen(self, height: int, width: int) -> int:
        """By one patch, in all blocks together."""
        return self._config.depth * height * width

    def _for_segments(self, grids: Tensor, own: Tensor, bucket: Bucket) -> dict[str, Any]:
        """What the tower would derive from whole images, given for this rank's rows `own` of them."""
        from transformers.vision_utils import get_vision_position_ids

        return {
            "position_ids": get_vision_position_ids(grids, self._config.spatial_merge_size)[own],
            BUCKET: bucket,
        }

    def _before_the_merger(self, packed: Tensor, grids: Tensor, options: dict[str, Any]) -> Tensor:
        # A tower may reorder what the merger returns, a row for each block of patches.
        with shadowed(self._tower, {"merger": self._by_block}):
            blocks = self._tower_forward(packed, grids, return_dict=True, **options).pooler_output
        return blocks.reshape(len(packed), -1)

    def _by_block(self, hidden: Tensor) -> Tensor:
        return hidden.unflatten(0, (-1, self.patch_alignment)).flatten(1)

    def _blank_grid(self) -> Tensor:
        side = self._config.spatial_merge_size
        return torch.tensor([[1, side, side]], device=self._tower.device)

    def _dealt_forward(
        self, hidden_states: Tensor, grid_thw: Tensor, **kwargs: Any
    ) -> BaseModelOutputWithPooling:
        features = self._encode({"pixel_values": hidden_states, "image_grid_thw": grid_thw})
        return self._as_output(torch.cat([rows for _, rows in features]))

    def _as_output(self, rows: Any) -> BaseModelOutputWithPooling:
        return BaseModelOutputWithPooling(pooler_output=rows)


def _rows(segments: Sequence[tuple[int, EncoderSegment]]) -> Tensor:
    """For each packed row, where it lies if its segment begins at the given place. -1 for padding."""
    runs = [
        padded(torch.arange(each.local_valid_length) + start + 1, each.local_padded_length, 0)
        for start, each in segments
    ]
    return torch.cat(runs) - 1


def _given(output: Any, *args: Any, **kwargs: Any) -> Any:
    return output
