"""Random numbers that are the same on every processor, and weights made from them."""

import zlib
from collections.abc import Sequence

import torch
from torch import Tensor, nn

_STEPS = 2**23


def seeded(*key: object) -> torch.Generator:
    return torch.Generator().manual_seed(zlib.crc32(repr(key).encode()))


def draw(shape: Sequence[int], generator: torch.Generator) -> Tensor:
    """Uniform in (-1, 1), in float32. From integers, since float sampling differs between processors."""
    return (
        2 * torch.randint(_STEPS, tuple(shape), generator=generator, dtype=torch.int32) + 1 - _STEPS
    ) / _STEPS


def weights_of(model: nn.Module) -> dict[str, Tensor]:
    """Parameters and persistent floating-point buffers, each once, in the model's own order."""
    persistent = model.state_dict(keep_vars=True)
    buffers = {
        name: buffer
        for name, buffer in model.named_buffers()
        if name in persistent and buffer.is_floating_point()
    }
    return {**dict(model.named_parameters()), **buffers}


def cast_weights(model: nn.Module, dtype: torch.dtype) -> nn.Module:
    """Unlike `model.to`, leaves rotary tables as transformers makes them."""
    for weight in weights_of(model).values():
        weight.data = weight.data.to(dtype)
    return model


@torch.no_grad()
def randomise(model: nn.Module, seed: int) -> None:
    """Default weights hide faults: biases are 0, norm weights 1, and attention is nearly uniform."""
    for name, weight in weights_of(model).items():
        values = draw(weight.shape, seeded(seed, name))
        if weight.ndim > 1:
            weight.copy_(values * (3 / weight[0].numel()) ** 0.5)  # keeps the variance of its input
        else:
            weight.copy_(values / 2 if name.endswith("bias") else 1 + values / 2)
