"""The ways in which a model may take its images. Discovery finds the one that fits by trying them."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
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


def draw_images(form: ImageInputs, config: Any, rows: Sequence[Sizes], generator: torch.Generator) -> Images:
    """Every size is read from `config`, which may be a checkpoint's or have the user's overrides."""
    sizes = [size for row in rows for size in row]
    images = (LAYOUTS | FURTHER_LAYOUTS)[form.layout](form, config, sizes, generator)
    if form.layout not in _BY_ROW:
        return images

    def by_row(tensor: Tensor) -> Tensor:
        return pad_sequence(list(tensor.split([len(row) for row in rows])), batch_first=True)

    others = {name: by_row(tensor) for name, tensor in images.others.items()}
    return Images(by_row(images.pixels), images.tokens, others)


def _squares(form: ImageInputs, config: Any, sizes: Sizes, generator: torch.Generator) -> Images:
    """All of one size, as for CLIP."""
    tower = tower_config(config)
    side = _side(tower.image_size)
    pixels = draw((len(sizes), _channels(tower), side, side), generator)
    if form.tokens_field:
        return Images(pixels, [operator.attrgetter(form.tokens_field)(config)] * len(sizes), {})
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
    frames = getattr(tower, "temporal_patch_size", getattr(tower, "patch_temporal", 1))
    values = _channels(tower) * frames * tower.patch_size**2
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


def _masked_squares(form: ImageInputs, config: Any, sizes: Sizes, generator: torch.Generator) -> Images:
    """A mask leaves out the last patches of an image's shorter side."""
    images, patch = _squares(form, config, sizes, generator), tower_config(config).patch_size
    mask = torch.ones_like(images.pixels[:, 0], dtype=torch.bool)
    for image, (height, width) in enumerate(sizes):
        mask[image, -patch:] &= height >= width
        mask[image, :, -patch:] &= width >= height
    return Images(images.pixels * mask[:, None], images.tokens, {"pixel_attention_mask": mask})


def _flagged_squares(form: ImageInputs, config: Any, sizes: Sizes, generator: torch.Generator) -> Images:
    """The mask has one flag for each image."""
    flags = torch.ones(len(sizes), dtype=torch.bool)
    return _squares(form, config, sizes, generator)._replace(others={"pixel_attention_mask": flags})


def _cross_attended(form: ImageInputs, config: Any, sizes: Sizes, generator: torch.Generator) -> Images:
    """An image has one token, and the tiles of one of the config's grids, which the text attends to."""
    tower = tower_config(config)
    grids = [list(grid) for grid in tower.supported_aspect_ratios]
    own = [[1 + (height > width), 1 + (width > height)] for height, width in sizes]
    mask = torch.arange(tower.max_num_tiles) < torch.tensor(own).prod(1, keepdim=True)
    pixels = draw((*mask.shape, _channels(tower), tower.image_size, tower.image_size), generator)
    ids = torch.tensor([1 + grids.index(grid) for grid in own])  # 0 is padding
    others = {"aspect_ratio_ids": ids, "aspect_ratio_mask": mask.long()}
    return Images(pixels * mask[..., None, None, None], [1] * len(sizes), others)


def _masked_patches(form: ImageInputs, config: Any, sizes: Sizes, generator: torch.Generator) -> Images:
    """A row of patches for each image, with its height and width in patches."""
    tower = tower_config(config)
    images = _with_positions(tower, sizes, form.stride, tower.patch_size, generator)
    mask = images.others["image_position_ids"][..., 0] >= 0
    shapes = torch.tensor(sizes) * form.stride
    return images._replace(others={"spatial_shapes": shapes, "pixel_attention_mask": mask.int()})


def _strip(form: ImageInputs, config: Any, sizes: Sizes, generator: torch.Generator) -> Images:
    """All images' patches side by side, in a picture that is one patch high."""
    tower, shapes = tower_config(config), torch.tensor(sizes) * form.stride
    width = int(shapes.prod(1).sum()) * tower.patch_size
    pixels = draw((1, _channels(tower), tower.patch_size, width), generator)
    return Images(pixels, [height * width for height, width in sizes], {"target_sizes": shapes})


def _square_grids(form: ImageInputs, config: Any, sizes: Sizes, generator: torch.Generator) -> Images:
    """As `_grids`, but a patch is not flattened."""
    images, patch = _grids(form, config, sizes, generator), tower_config(config).patch_size
    return images._replace(pixels=images.pixels.unflatten(1, (-1, patch, patch)))


def _token_grids(form: ImageInputs, config: Any, sizes: Sizes, generator: torch.Generator) -> Images:
    """A square of pixels for each token, with its channels last. The grids count tokens."""
    tower, tokens = tower_config(config), [height * width for height, width in sizes]
    side = tower.spatial_merge_size * tower.patch_size
    pixels = draw((sum(tokens), side, side, _channels(tower)), generator)
    return Images(pixels, tokens, {"image_grid_thw": torch.tensor([[1, *size] for size in sizes])})


def _grids_with_merges(form: ImageInputs, config: Any, sizes: Sizes, generator: torch.Generator) -> Images:
    """The call says how many patches of a side make a token: here twice the stride, so that some merge."""
    merge = 2 * form.stride
    images = _grids(replace(form, stride=merge), config, sizes, generator)
    return images._replace(others=images.others | {"image_merge_sizes": torch.full((len(sizes),), merge)})


def _lined_grids(form: ImageInputs, config: Any, sizes: Sizes, generator: torch.Generator) -> Images:
    """A token follows each line."""
    tokens = [height * (width + 1) for height, width in sizes]
    return _grids(form, config, sizes, generator)._replace(tokens=tokens)


def _framed_grids(form: ImageInputs, config: Any, sizes: Sizes, generator: torch.Generator) -> Images:
    """A token follows each line, and the tower adds one before and one after the image."""
    images = _lined_grids(form, config, sizes, generator)
    return images._replace(tokens=[count + 2 for count in images.tokens])


def _tokens_per_side(form: ImageInputs, tower: Any) -> int:
    return -(-(_side(tower.image_size) // _side(tower.patch_size)) // form.stride)


def _side(size: int | Sequence[int]) -> int:
    return size if isinstance(size, int) else size[0]


def _channels(tower: Any) -> int:
    return getattr(tower, "num_channels", 3)


Layout = Callable[[ImageInputs, Any, Sizes, torch.Generator], Images]
# In the order of trial. A linear patch embedding would also take a square whose side is as wide as a patch.
LAYOUTS: dict[str, Layout] = {
    "pooled patches": _pooled_patches,
    "merged patches": _merged_patches,
    "crops": _crops,
    "patches": _patches,
    "squares": _squares,
    "grids": _grids,
    "padded": _padded,
    "tiles": _tiles,
}
# Tried when those fit at no stride.
FURTHER_LAYOUTS: dict[str, Layout] = {
    "masked squares": _masked_squares,
    "flagged squares": _flagged_squares,
    "cross-attended tiles": _cross_attended,
    "masked patches": _masked_patches,
    "strip": _strip,
    "square grids": _square_grids,
    "token grids": _token_grids,
    "grids with merges": _grids_with_merges,
    "lined grids": _lined_grids,
    "framed grids": _framed_grids,
}
# These have a row of images for each row of tokens, filled up with zeros.
_BY_ROW = ("masked squares", "flagged squares", "cross-attended tiles")
# These are tried only on a model whose `forward` takes the argument.
NEEDED_ARGUMENTS = {
    **dict.fromkeys(
        ("grids", "square grids", "token grids", "lined grids", "framed grids"), "image_grid_thw"
    ),
    **dict.fromkeys(("padded", "tiles"), "image_sizes"),
    **dict.fromkeys(("masked squares", "flagged squares"), "pixel_attention_mask"),
    "cross-attended tiles": "cross_attention_mask",
    "masked patches": "spatial_shapes",
    "strip": "target_sizes",
    "grids with merges": "image_merge_sizes",
}
