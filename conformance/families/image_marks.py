"""What tells a model where in the text its images are, beside their placeholders."""

import re
from typing import Any

import torch
from torch import Tensor


def cross_attention_mask(is_image: Tensor, tiles: Tensor) -> Tensor:
    """Each token sees the real `tiles` of the last image before it in its row, if there is one."""
    sees = is_image.cumsum(1)[..., None] == torch.arange(1, tiles.shape[1] + 1)
    return sees[..., None] * tiles[:, None]


def delimited(ids: Tensor, is_image: Tensor, delimiters: tuple[str, ...], config: Any) -> Tensor:
    """With the `delimiters` around each image. No other special token stays, since the model counts them."""
    special = [
        value
        for name, value in vars(config).items()
        if re.search(r"token_(id|index)$", name) and type(value) is int
    ]
    ordinary = min(set(range(len(special) + 1)) - set(special))
    ids = ids.masked_fill(torch.isin(ids, torch.tensor(special)) & ~is_image, ordinary)
    for name, shift in zip(delimiters, (-1, 1), strict=False):
        ids = ids.masked_fill(is_image.roll(shift, 1) & ~is_image, getattr(config, name))
    return ids
