"""Random numbers that are the same on every processor, and weights made from them."""

import contextlib
import re
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

_STEPS = 2**23
# Whole blocks, since a port that fuses q, k and v can't freeze just one of them.
_FROZEN = re.compile(
    r"\.\d*[02468]\.\w*(attn|attention|mixer|mamba)\w*\.|\.\d*[13579]\.\w*(mlp|moe|ffn|feed_forward|norm)\w*\."
    r"|(^|\.)(visual|vision_\w+|embed_vision|image_embed)\."
)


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
    weights = list(weights_of(model).values())
    if weights and weights[0].dtype == torch.float64:  # a table of positions may be made in the model's dtype
        weights += [buffer for buffer in model.buffers() if buffer.dtype == torch.float64]
    for weight in weights:
        weight.data = weight.data.to(dtype)
    return model


@torch.no_grad()
def randomise(model: nn.Module, seed: int) -> None:
    """Default weights hide faults: biases are 0, norm weights 1, and attention is nearly uniform."""
    for name, weight in weights_of(model).items():
        values = draw(weight.shape, seeded(seed, name))
        if weight.ndim > 1:
            weight.copy_(
                values * (3 / _fan_in(model, name, weight)) ** 0.5
            )  # keeps the variance of its input
        else:
            weight.copy_(values / 2 if name.endswith("bias") else 1 + values / 2)


def freeze_some(model: Any) -> None:
    """The embedding, the head, a vision tower, the attention of even layers, and the rest of odd ones."""
    for module in filter(None, (model.get_input_embeddings(), model.get_output_embeddings())):
        module.requires_grad_(False)
    for name, parameter in model.named_parameters():
        if _FROZEN.search(name):
            parameter.requires_grad_(False)


def _fan_in(model: nn.Module, name: str, weight: Tensor) -> float:
    owner = model.get_submodule(name.rpartition(".")[0])
    if weight.ndim == 3 and not isinstance(owner, nn.Conv1d):
        return weight[0].numel() ** 0.5  # a matrix for each expert, which may be stored either way round
    return weight[0].numel()


@contextlib.contextmanager
def buffers_kept(model: nn.Module) -> Iterator[set[str]]:
    """Undoes what training does to buffers, so that no call depends on an earlier one.

    Afterwards, the set has the names of those that had changed.
    """
    buffers = {name: each for name, each in model.named_buffers() if not each.is_meta}
    before = {name: _local(buffer).clone() for name, buffer in buffers.items()}
    changed: set[str] = set()
    owners = {name: model.get_submodule(name.rpartition(".")[0]) for name in buffers}

    def restore(*_: Any) -> None:
        for name, buffer in buffers.items():
            if not _local(buffer).equal(before[name]):
                _local(buffer).data.copy_(before[name])
                changed.add(name)
            owner, leaf = owners[name], name.rpartition(".")[2]
            # A new rotary table must stay, since its module remembers the length that it is for.
            if getattr(owner, leaf, buffer) is not buffer and is_persistent(owner, leaf):
                setattr(owner, leaf, buffer)
                changed.add(name)

    with model.register_forward_pre_hook(restore):
        yield changed
    restore()


def is_persistent(module: nn.Module, buffer: str) -> bool:
    """A port's `state_dict` would say so too, but may gather, or name tensors in its own way."""
    return buffer not in module._non_persistent_buffers_set


def _local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
