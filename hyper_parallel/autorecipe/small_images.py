"""The small copy of a multimodal model once more, with small images among its tokens."""

import copy
import inspect
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hyper_parallel.autorecipe.small_copy import SmallCopy, Unproved, describe

# Two in the first row, none in the second and one in the third.
IMAGES = 3
_PATCHES_A_SIDE = 4
_MARKERS = ("mm_token_type_ids", "token_type_ids")
_DECODERS_WIDTH = r"(out|text)_hidden_size|projection_dim|\w*output_dim"


@dataclass(frozen=True)
class CopyWithImages(SmallCopy):
    """`images` are those of `inputs` that have no row for each row of tokens."""

    images: dict[str, Tensor]

    def prompts(self) -> dict[str, Any]:
        return super().prompts() | {
            name: each[: len(each) // IMAGES * 2] for name, each in self.images.items()
        }


def takes_images(model: Any) -> bool:
    """Among its tokens, in the way of transformers' vision-language models."""
    arguments = inspect.signature(model.forward).parameters
    return {"input_ids", "pixel_values"} <= arguments.keys() and hasattr(
        model.base_model, "get_image_features"
    )


def with_images(small: SmallCopy, real_config: Any) -> CopyWithImages:
    """Raises Unproved."""
    reason = ""
    try:
        model = _with_few_patches(small.model, real_config)
        candidates = list(_images(model))
    except Exception as error:  # as for any small copy
        candidates, reason = [], describe(error)
    for images in candidates:
        try:
            with torch.no_grad():
                inputs = _with_placeholders(model, small.inputs, images)
                seeing = CopyWithImages(model, small.factor, inputs | images, small.unlike, images)
                output = seeing.at_real_tokens(model(**seeing.inputs))
                darker = seeing.inputs | {"pixel_values": images["pixel_values"] - 1}
                if not output.isfinite().all() or output.equal(seeing.at_real_tokens(model(**darker))):
                    raise Unproved("its output doesn't follow the pixels")
            return seeing
        except Exception as error:  # a wrong guess fails in any way
            reason = reason or describe(error)
    raise Unproved(f"no small copy of it runs with images ({reason})")


def _with_few_patches(model: Any, real: Any) -> Any:
    """It has the weights of `model`, but for tables of positions."""
    config = copy.deepcopy(model.config)
    tower = config.vision_config
    side = _side(tower.patch_size) * _PATCHES_A_SIDE
    for owner, whole in ((config, real), (tower, real.vision_config)):
        for name, value in list(vars(owner).items()):
            if name == "image_size":
                setattr(owner, name, [side, side] if isinstance(value, list | tuple) else side)
            elif name == "window_size" and hasattr(owner, "spatial_merge_size"):  # in pixels
                setattr(owner, name, _side(tower.patch_size) * owner.spatial_merge_size)
            elif name == "image_grid_pinpoints":
                setattr(owner, name, [[side, side]])
            elif name.endswith("tokens_per_image"):
                setattr(owner, name, _PATCHES_A_SIDE)
            elif re.search(r"feature_layers?$", name) and isinstance(value, list | tuple):
                setattr(owner, name, [-1 - place % 2 for place in range(len(value))])
            elif (
                re.fullmatch(_DECODERS_WIDTH, name)
                and getattr(whole, name) == real.get_text_config().hidden_size
            ):
                setattr(owner, name, config.get_text_config().hidden_size)
    rebuilt = type(model)._from_config(config).float().eval()
    shapes = {name: each.shape for name, each in rebuilt.named_parameters()}
    weights = {name: each for name, each in model.named_parameters() if shapes.get(name) == each.shape}
    rebuilt.load_state_dict(weights, strict=False)
    return rebuilt


def _images(model: Any) -> Iterator[dict[str, Tensor]]:
    """The forms in which processors give them."""
    tower, takes = model.config.vision_config, inspect.signature(model.forward).parameters
    channels, patch = getattr(tower, "num_channels", 3), _side(tower.patch_size)
    side = patch * _PATCHES_A_SIDE
    if "image_grid_thw" in takes:  # all images' patches in one list
        values = channels * getattr(tower, "temporal_patch_size", 1) * patch**2
        grids = torch.tensor([[1, _PATCHES_A_SIDE, _PATCHES_A_SIDE]] * IMAGES)
        yield {"pixel_values": torch.randn(IMAGES * _PATCHES_A_SIDE**2, values), "image_grid_thw": grids}
        return
    if "image_position_ids" in takes:  # a row of patches for each image, with each one's place
        across = torch.arange(2 * getattr(tower, "pooling_kernel_size", 1))
        places = torch.cartesian_prod(across, across).repeat(IMAGES, 1, 1)
        yield {
            "pixel_values": torch.rand(*places.shape[:2], channels * patch**2),
            "image_position_ids": places,
        }
        return
    sizes = {"image_sizes": torch.full((IMAGES, 2), side)}
    for tiles in ((), (1,), (2,)):  # two are an overview and a tile
        pixels = {"pixel_values": torch.randn(IMAGES, *tiles, channels, side, side)}
        yield from (pixels, pixels | sizes) if "image_sizes" in takes else (pixels,)


def _with_placeholders(model: Any, inputs: dict[str, Any], images: dict[str, Tensor]) -> dict[str, Any]:
    """They come before the text, so the second row gets more padding on its left."""
    features = model.base_model.get_image_features(**images, return_dict=True).pooler_output
    tokens = sum(each.numel() for each in features) // model.config.get_text_config().hidden_size // IMAGES
    ids, mask = inputs["input_ids"], inputs["attention_mask"]
    one = torch.tensor([False] + [True] * tokens)
    is_image = torch.stack([one.repeat(2), (one & False).repeat(2), torch.cat([one, one & False])])
    length = is_image.shape[1]
    ids = torch.cat([ids[:, :1].where(~is_image, model.config.image_token_id), ids], 1)
    marks = torch.cat([is_image.long(), torch.zeros_like(mask)], 1)
    takes = inspect.signature(model.forward).parameters
    return (
        inputs
        | {"input_ids": ids, "attention_mask": torch.cat([mask[:, :1].expand(-1, length), mask], 1)}
        | {name: marks for name in _MARKERS if name in takes}
    )


def _side(size: Any) -> int:
    return size if isinstance(size, int) else size[0]
