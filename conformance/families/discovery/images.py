"""Proposes a small vision tower for a model whose forward takes pixels, and ways to give it images."""

import inspect
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from conformance.families.discovery.config_fields import Values, declared_defaults, is_count, nested_configs
from conformance.families.discovery.shrinking import shrink
from conformance.families.image_layouts import FURTHER_LAYOUTS, LAYOUTS, NEEDED_ARGUMENTS, tower_config
from conformance.families.subject import PIXEL_ARGUMENTS, ImageInputs

_MARKERS = ("mm_token_type_ids", "token_type_ids")
_TOKENS_PER_IMAGE = r"\w*tokens_per_image"
_DELIMITERS = [(f"{kind}_start_token_id", f"{kind}_end_token_id") for kind in ("image", "vision")]
# Most tokens first: too many placeholders always raise, while too few may drop features unseen.
_STRIDES = (1, 2, 4)
# Apart from `sizes`, since a text model's config may have a tower that is never built.
SMALL_IMAGES = {
    r"patch_size|pooling_kernel_size": 2,
    r"image_size|crop_size": 12,
    _TOKENS_PER_IMAGE: 4,
    r"position_embedding_size|\w*posemb_size": 16,
}
# Unlike the decoder's, so that no mix-up of the two goes unseen.
_WIDTHS = {
    r"hidden_size|\w*embed_dim|output_proj_dims": 32,
    r"intermediate_size|mlp_dim": 40,
    r"output_channels": 16,
}


def takes_pixels(model: Any) -> bool:
    return bool(_arguments(model, PIXEL_ARGUMENTS))


def small_tower(default: Any) -> Values:
    """What to add to the shrunk fields of the `default` config. An optional tower is put in."""
    values, tower = _sized(default, SMALL_IMAGES), tower_config(default)
    if tower is default:
        return values
    own: Values = {}
    if tower is None:
        tower = default.sub_configs["vision_config"]()
        own = shrink(tower, keep_text_tokens=False)
    own |= _sized(tower, SMALL_IMAGES | _WIDTHS)
    # The layers that attend to the whole image, among windowed ones.
    own |= {name: [1] for name in declared_defaults(tower) if re.fullmatch(r"\w*att\w*_indexes", name)}
    return values | {f"vision_config.{name}": value for name, value in own.items()}


def image_inputs(model: Any) -> Iterator[ImageInputs]:
    """Candidates, of which most don't fit the model."""
    config = model.config
    counts = [name for name in declared_defaults(config) if re.fullmatch(_TOKENS_PER_IMAGE, name)]
    latents = [  # a resampler makes so many tokens of any image
        f"{part}.{name}"
        for part, nested in nested_configs(config).items()
        for name in declared_defaults(nested)
        if name.endswith("n_latents")
    ]
    candidates = [
        *_layouts(model, LAYOUTS, "squares", counts),
        *_layouts(model, FURTHER_LAYOUTS, "masked squares", latents),
    ]
    for pair in _DELIMITERS:
        names = tuple(name for name in pair if getattr(config, name, None) is not None)
        if pair[0] in names:
            candidates += [
                replace(images, delimiters=names) for images in candidates if not images.delimiters
            ]
    for images in candidates:
        yield from (images, replace(images, in_prompts=False))


def _layouts(model: Any, layouts: Iterable[str], counted: str, counts: list[str]) -> Iterator[ImageInputs]:
    """The layout `counted` is first tried with as many tokens as each of the fields `counts` says."""
    marker = next(iter(_arguments(model, _MARKERS)), None)
    unfit = {layout for layout, needed in NEEDED_ARGUMENTS.items() if not _arguments(model, (needed,))}
    for argument in _arguments(model, PIXEL_ARGUMENTS):
        for name in counts:
            yield ImageInputs(counted, argument, marker, tokens_field=name)
        for stride in _STRIDES:
            yield from (
                ImageInputs(layout, argument, marker, stride) for layout in layouts if layout not in unfit
            )


def _arguments(model: Any, names: tuple[str, ...]) -> list[str]:
    return [name for name in names if name in inspect.signature(model.forward).parameters]


def _sized(config: Any, sizes: dict[str, int]) -> Values:
    return {
        name: small
        for name, default in declared_defaults(config).items()
        for pattern, small in sizes.items()
        if is_count(default) and re.fullmatch(pattern, name)
    }
