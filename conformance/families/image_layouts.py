"""The ways in which a model may take its images. Discovery finds the one that fits by trying them."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from conformance.families.subject import ImageInputs
from conformance.families.weights import draw

# Each image's height and width in tokens, for a model that lets them vary.
Sizes = Sequence[tuple[int, int]]


class Images(NamedTuple):
    """`tokens` counts the placeholders of each image. `others` are the arguments that describe the images."""

    pixels: Tensor
    tokens: list[int]
    others: dict[str, Tensor]


def tower_config(config: Any) -> Any:
    """None if the tower is optional, and absent. One that is a single layer has no config of its own."""
    return getattr(config, "vision_config", config)


def placeholder_id(config: Any) -> int:
    owner = config if hasattr(config, "image_token_id") else tower_config(config)
    return int(owner.image_token_id)


def draw_images(form: ImageInputs, config: Any, sizes: Sizes, generator: torch.Generator) -> Images:
    """Every size is read from `config`, which may be a checkpoint's or have the user's overrides."""
    return LAYOUTS[form.layout](form, config, sizes, generator)


def _squares(form: ImageInputs, config: Any, sizes: Sizes, generator: torch.Generator) -> Images:
    """All of one size, as for CLIP."""
    tower = tower_config(config)
    side = _side(tower.image_size)
    pixels = draw((len(sizes), _channels(tower), side, side), generator)
    if form.tokens_field:
        return Images(pixels, [getattr(config, form.tokens_field)] * len(sizes), {})
    return Images(pixels, [_tokens_per_side(form, tower) ** 2] * len(sizes), {})


def _patches(form: ImageInputs, config: Any, sizes: Sizes, generator: torch.Generator) -> Images:
    """One sequence of all images' patches, each of which makes a token."""
    tower, tokens = tower_config(config), [height * width for height, width in sizes]
    return Images(draw((1, sum(tokens), _channels(tower) * tower.patch_size**2), generator), tokens, {})


def _pooled_patches(form: ImageInputs, config: Any, sizes: Sizes, generator: torch.Generator) -> Images:
    """The tower pools a square of patches into each token."""
    tower = tower_config(config)
    return _with_positions(tower, sizes, tower.pooling_kernel_size, tower.patch_size, generator)


def _merged_patches(form: ImageInputs, config: Any, sizes: Sizes, generator: torch.Generator) -> Images:
    """The processor has joined a square of patches for each token."""
    tower = tower_config(config)
    return _with_positions(tower, sizes, 1, tower.pooling_kernel_size * tower.patch_size, generator)


def _with_positions(tower: Any, sizes: Sizes, pooled: int, patch: int, generator: torch.Generator) -> Images:
    """A row of patches for each image, with each one's (x, y). Padding is at (-1, -1)."""
    grids = [
        torch.cartesian_prod(torch.arange(height * pooled), torch.arange(width * pooled)).flip(1)
        for height, width in sizes
    ]
    patches = [draw((len(grid), _channels(tower) * patch**2), generator) for grid in grids]
    return Images(
        pad_sequence(patches, batch_first=True),
        [height * width for height, width in sizes],
        {"image_position_ids": pad_sequence(grids, batch_first=True, padding_value=-1)},
    )


def _crops(form: ImageInputs, config: Any, sizes: Sizes, generator: torch.Generator) -> Images:
    """An overview of each image, then its square crops. A token follows each line, and one parts the two."""
    tower = tower_config(config)
    crop, side = tower.crop_size, _tokens_per_side(form, tower)
    # Two crops at most, since each takes many tokens.
    grids = [(1 + (height > width), 1 + (width > height)) for height, width in sizes]
    pixels = draw((len(sizes), 3, _channels(tower), crop, crop), generator)
    mask = torch.ones(len(sizes), 3, crop // tower.patch_size, crop // tower.patch_size)
    for image, (_, across) in enumerate(grids):  # the last column of tokens is padding
        mask[image, across::across, :, (side - 1) * form.stride :] = 0
    tokens = [down * side * across * side + 1 + side * (side + 1) for down, across in grids]
    return Images(pixels, tokens, {"image_sizes": torch.tensor(grids) * crop, "image_attention_mask": mask})


def _grids(form: ImageInputs, config: Any, sizes: Sizes, generator: torch.Generator) -> Images:
    """All images' patches in one list, with each one's frames, height and width. A square makes a token."""
    tower = tower_config(config)
    merge = getattr(tower, "spatial_merge_size", form.stride)
    grids = torch.tensor([[1, height * merge, width * merge] for height, width in sizes])
    values = _channels(tower) * getattr(tower, "temporal_patch_size", 1) * tower.patch_size**2
    pixels = draw((int(grids.prod(1).sum()), values), generator)
    return Images(pixels, [height * width for height, width in sizes], {"image_grid_thw": grids})


def _padded(form: ImageInputs, config: Any, sizes: Sizes, generator: torch.Generator) -> Images:
    """Each image has its own size, within the largest."""
    tower = tower_config(config)
    own = torch.tensor(sizes) * getattr(config, "spatial_merge_size", 1) * tower.patch_size
    pixels = draw((len(sizes), _channels(tower), *own.amax(0).tolist()), generator)
    return Images(pixels, [height * width for height, width in sizes], {"image_sizes": own})


def _tiles(form: ImageInputs, config: Any, sizes: Sizes, generator: torch.Generator) -> Images:
    """An overview of each image, then the tiles of one of the config's grids. A token follows each line."""
    tower = tower_config(config)
    tile, side = tower.image_size, _tokens_per_side(form, tower)
    smallest = sorted(config.image_grid_pinpoints, key=math.prod)[:2]
    own = torch.tensor([smallest[(height > width) % len(smallest)] for height, width in sizes])
    pixels = draw((len(sizes), 1 + int((own // tile).prod(1).max()), _channels(tower), tile, tile), generator)
    tokens = [side**2 + down * side * (across * side + 1) for down, across in (own // tile).tolist()]
    return Images(pixels, tokens, {"image_sizes": own})


def _tokens_per_side(form: ImageInputs, tower: Any) -> int:
    return -(-(_side(tower.image_size) // _side(tower.patch_size)) // form.stride)


def _side(size: int | Sequence[int]) -> int:
    return size if isinstance(size, int) else size[0]


def _channels(tower: Any) -> int:
    return getattr(tower, "num_channels", 3)


# In the order of trial. A linear patch embedding would also take a square whose side is as wide as a patch.
LAYOUTS: dict[str, Callable[[ImageInputs, Any, Sizes, torch.Generator], Images]] = {
    "pooled patches": _pooled_patches,
    "merged patches": _merged_patches,
    "crops": _crops,
    "patches": _patches,
    "squares": _squares,
    "grids": _grids,
    "padded": _padded,
    "tiles": _tiles,
}
# These are tried only on a model whose `forward` takes the argument.
NEEDED_ARGUMENTS = {"grids": "image_grid_thw", "padded": "image_sizes", "tiles": "image_sizes"}
