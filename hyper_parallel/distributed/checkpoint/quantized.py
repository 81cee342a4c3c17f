"""A split model's weights are plain floats, so a quantized checkpoint is dequantized, or refused."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hyper_parallel.distributed.checkpoint.safetensors_files import Stored
from hyper_parallel.distributed.weights.boxes import Box

_SCALE = "_scale_inv"
_FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_WAY_OUT = "dequantize it with transformers, save it, and load that"


@dataclass(frozen=True)
class Scaled(Stored):
    """An FP8 tensor. Each element of `scale` multiplies a `block` of its last dimensions."""

    scale: Stored
    block: tuple[int, ...]

    def read(self, box: Box) -> Tensor:
        cuts = box.ranges[len(box.ranges) - len(self.block) :]
        sides = list(zip(cuts, self.block, strict=True))
        blocks = Box(tuple(range(cut.start // size, math.ceil(cut.stop / size)) for cut, size in sides))
        factors = self.scale.read(blocks)
        # Bytes are the exponents of powers of two.
        factors = (factors.float() - 127).exp2() if factors.dtype == torch.uint8 else factors.float()
        for dim, (cut, size) in enumerate(sides):
            places = torch.arange(cut.start, cut.stop, device="cpu") // size - cut.start // size
            factors = factors.index_select(dim, places)
        return super().read(box).float() * factors


def quantization_of(config: Any) -> dict[str, Any]:
    """Empty for plain weights."""
    for each in (config, config.get_text_config(decoder=True)):
        if settings := getattr(each, "quantization_config", None):
            found = settings if isinstance(settings, dict) else settings.to_dict()
            method = found.get("quant_method")
            return found | {"quant_method": getattr(method, "value", method)}
    return {}


def refusal_of(method: str | None) -> NotImplementedError:
    return NotImplementedError(
        f"the model is quantized with quant_method={method!r}, and its weights can't be split; "
        f"hyper_parallel.from_pretrained dequantizes 'fp8' and 'mxfp4' checkpoints. For others, {_WAY_OUT}"
    )


def require_plain_weights(model: nn.Module) -> None:
    if getattr(model, "is_quantized", False):
        raise refusal_of(quantization_of(model.config).get("quant_method"))
    for name, weight in model.named_parameters():
        if weight.is_floating_point() and weight.itemsize == 1:
            raise NotImplementedError(
                f"{name} is quantized to {weight.dtype}, and can't be split; {_WAY_OUT}"
            )


def require_no_scales(stored: Mapping[str, Stored]) -> None:
    """Without a quantization config, transformers would cast FP8 weights and drop their scales."""
    scaled = {key.rpartition(".")[0] for key in stored if "scale" in key.rpartition(".")[2]}
    for key, tensor in stored.items():
        if tensor.dtype in _FLOAT8 and key.rpartition(".")[0] in scaled:
            raise NotImplementedError(
                f"{key} is stored in {tensor.dtype} with a scale, but the config has no quantization_config "
                "that says how to apply it"
            )


def with_their_scales(stored: Mapping[str, Stored], block: Sequence[int] | None) -> dict[str, Stored]:
    """The weights of a checkpoint whose `quant_method` is "fp8"."""
    weights: dict[str, Stored] = {}
    for key, tensor in stored.items():
        if key.endswith((_SCALE, "activation_scale")):
            continue
        scale = stored.get(key + _SCALE)
        if (tensor.dtype in _FLOAT8) != (scale is not None):
            raise NotImplementedError(
                f"{key} is stored in {tensor.dtype} {'with' if scale else 'without'} {key + _SCALE}; "
                f"only FP8 weights with such a scale are read. For others, {_WAY_OUT}"
            )
        weights[key] = tensor
        if scale:
            sides = _block_of(key, tensor.shape, scale.shape, block)
            weights[key] = Scaled(tensor.path, tensor.start, tensor.dtype, tensor.shape, scale, sides)
    return weights


def _block_of(
    key: str, shape: tuple[int, ...], grid: tuple[int, ...], block: Sequence[int] | None
) -> tuple[int, ...]:
    """The config's block counts where it fits, since the last block of a dimension may be shorter."""
    if math.prod(grid) == 1 and len(grid) <= len(shape):
        return shape[len(shape) - len(grid) :]
    if len(grid) == len(shape):
        configured = (*[1] * (len(shape) - 2), *(block or ()))
        if len(configured) == len(shape) and grid == _grid_of(shape, configured):
            return configured
        if not any(size % count for size, count in zip(shape, grid, strict=True)):
            return _grid_of(shape, grid)
    raise ValueError(f"{key + _SCALE} has the shape {grid}, which is no grid of blocks over {shape}")


def _grid_of(shape: Sequence[int], sizes: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.ceil(length / size) for length, size in zip(shape, sizes, strict=True))
