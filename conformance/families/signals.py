"""The input of an encoder that reads no tokens: pixels, audio features or a waveform."""

from typing import Any

import torch
from torch import Tensor

from conformance.families.weights import draw

# For a model that takes any size. Five stages may each halve an image, and convolutions take 400 samples.
_IMAGE_SIDE, _FRAMES_PER_TOKEN, _SAMPLES_PER_TOKEN = 32, 4, 400
_FEATURE_WIDTHS = ("input_feat_per_channel", "feature_projection_input_dim", "num_mel_bins")


def draw_signal(
    argument: str, config: Any, rows: int, tokens: int, generator: torch.Generator
) -> tuple[Tensor, int | None]:
    """And its length in time, if it has one. Where the model allows, that makes about so many `tokens`."""
    if argument == "pixel_values":
        size = _field(config, "image_size") or _IMAGE_SIDE
        sides = (size, size) if isinstance(size, int) else size
        return draw((rows, _field(config, "num_channels") or 3, *sides), generator), None
    if argument == "input_values":
        return draw((rows, samples := tokens * _SAMPLES_PER_TOKEN), generator), samples
    if argument != "input_features" or not (width := _field(config, *_FEATURE_WIDTHS)):
        raise ValueError(f"the judge can't make the {argument} that the model takes")
    if all(hasattr(config, name) for name in ("num_mel_bins", "max_source_positions")):
        # A spectrogram of a fixed length, which a convolution halves.
        return draw((rows, width, frames := 2 * config.max_source_positions), generator), frames
    width *= _field(config, "input_channels") or 1
    return draw((rows, frames := tokens * _FRAMES_PER_TOKEN, width), generator), frames


def stretched(mask: Tensor, length: int) -> Tensor:
    """A mask over tokens, for a signal of that length."""
    return mask[:, torch.arange(length) * mask.shape[1] // length]


def _field(config: Any, *names: str) -> Any:
    """The first that the config has, or else that of one of its parts."""
    owners = [config, *(getattr(config, part, None) for part in config.sub_configs)]
    return next((value for owner in owners for name in names if (value := getattr(owner, name, None))), None)
