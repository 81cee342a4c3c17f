"""The two kinds of linear layer: torch's, and transformers' `Conv1D`, which stores its weight transposed."""

from typing import Any

from torch import nn


def is_conv1d(module: nn.Module) -> bool:
    """By its attributes, since custom modeling code often has a copy of the class."""
    weight = getattr(module, "weight", None)
    return getattr(weight, "ndim", 0) == 2 and isinstance(getattr(module, "nf", None), int)


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or is_conv1d(module)


def output_dim(module: nn.Module, parameter: str) -> int:
    """The dimension of `parameter` that has the module's output features."""
    return int(parameter == "weight" and (is_conv1d(module) or isinstance(module, nn.Embedding)))


def input_width(linear: Any) -> int:
    return linear.weight.shape[1 - output_dim(linear, "weight")]


def output_width(linear: Any) -> int:
    return linear.weight.shape[output_dim(linear, "weight")]
