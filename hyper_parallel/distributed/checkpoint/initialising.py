"""Draws a new model's weights a module at a time, each from a seed of its own, so alike on any mesh."""

import zlib
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hyper_parallel.distributed.checkpoint.transformers_internals import initialise_along
from hyper_parallel.distributed.weights.boxes import Box


class Initialiser:
    """`model` is on the meta device, and is never split. Only the latest module's values are kept."""

    def __init__(self, model: Any, seed: int) -> None:
        self._model = model
        # torch's generator reads 32 bits. Counting on from here, no two modules get the same ones.
        first = zlib.crc32(str(seed).encode())
        modules = model.named_modules(remove_duplicate=False)
        self._seeds = {name: first + number for number, (name, _) in enumerate(modules)}
        self._latest: dict[str, dict[str, Tensor]] = {}

    def sources(self) -> dict[str, list["Drawn"]]:
        origins = self._model.all_tied_weights_keys
        return {
            name: [Drawn(self, origins.get(name, name), Box.whole(weight.shape))]
            for name, weight in self._model.state_dict().items()
        }

    def whole(self, name: str) -> Tensor:
        prefix, _, own = name.rpartition(".")
        if prefix not in self._latest:
            self._latest.clear()
            self._latest[prefix] = self._draw(prefix)
        return self._latest[prefix][own]

    @torch.no_grad()
    def _draw(self, prefix: str) -> dict[str, Tensor]:
        """The modules around it have their say too. Their other parts are on the meta device, at no cost."""
        module = self._model.get_submodule(prefix)
        empty = dict(module.named_parameters(recurse=False)) | dict(module.named_buffers(recurse=False))
        try:
            for name, tensor in empty.items():
                setattr(module, name, _unset_like(tensor))
            with torch.random.fork_rng(devices=[]), torch.device("cpu"):
                torch.default_generator.manual_seed(self._seeds[prefix])
                initialise_along(self._model, prefix)
                if _first_unset(module) and hasattr(module, "reset_parameters"):  # torch's own defaults
                    module.reset_parameters()
                    initialise_along(self._model, prefix)
            if unset := _first_unset(module):
                raise NotImplementedError(
                    f"the model's _init_weights gives {f'{prefix}.{unset}'.lstrip('.')} no values, so it "
                    "can't be built in parts; build the model on the CPU, and call parallelize"
                )
            return {name: getattr(module, name).detach() for name in empty}
        finally:
            for name, tensor in empty.items():
                setattr(module, name, tensor)


@dataclass(frozen=True)
class Drawn:
    """Stands where a stored tensor would."""

    initialiser: Initialiser
    name: str
    box: Box

    def read_into(self, target: Tensor, box: Box) -> None:
        target.copy_(box.of(self.initialiser.whole(self.name)))


def _unset_like(tensor: Tensor) -> Tensor:
    values = torch.full_like(tensor, torch.nan if tensor.is_floating_point() else 0, device="cpu")
    return nn.Parameter(values, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else values


def _first_unset(module: nn.Module) -> str | None:
    tensors = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
    return next((name for name, each in tensors if each.numel() and each.max().isnan()), None)
