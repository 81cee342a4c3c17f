"""The small copy's input where that is no tokens: pixels, audio features or a waveform."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

# For a model that takes any size. Five stages may each halve an image, and convolutions take 400 samples.
_IMAGE_SIDE, _FRAMES, _SAMPLES = 64, 56, 4400
_FEATURE_WIDTHS = ("input_feat_per_channel", "feature_projection_input_dim", "num_mel_bins")


def signal_for(model: Any, takes: Collection[str], rows: int) -> dict[str, Tensor]:
    """Empty for a model that reads tokens. `takes` has the arguments of its `forward`."""
    config, name = model.config, model.main_input_name
    if name == "inputs":  # of any kind, so the model takes it by the usual name too
        name = next((usual for usual in ("pixel_values", "input_values") if usual in takes), name)
    if name == "pixel_values" and "input_ids" not in takes:
        size = _field(config, "image_size") or _IMAGE_SIDE
        sides = (size, size) if isinstance(size, int) else size
        return {name: torch.randn(rows, _field(config, "num_channels") or 3, *sides)}
    if name == "input_values" and "input_ids" not in takes:
        return {name: torch.randn(rows, _SAMPLES)}
    if name != "input_features" or not (width := _field(config, *_FEATURE_WIDTHS)):
        return {}
    if hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        # A spectrogram of a fixed length, which a convolution halves.
        return {name: torch.randn(rows, width, 2 * config.max_source_positions)}
    if "input_ids" in takes:
        return {}
    return {name: torch.randn(rows, _FRAMES, width * (_field(config, "input_channels") or 1))}


def _field(config: Any, *names: str) -> Any:
    """The first that the config has, or else that of one of its parts."""
    owners = [config, *(getattr(config, part, None) for part in config.sub_configs)]
    return next((value for owner in owners for name in names if (value := getattr(owner, name, None))), None)
