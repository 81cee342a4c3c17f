"""What the library remembers of a model that it has split."""

from typing import Any, TypeVar

import torch
from torch import nn

from hyper_parallel.distributed.common.topology import Topology

Part = TypeVar("Part")
_ATTRIBUTE = "_hyper_parallel"


class ParallelState:
    """Keeps what the steps leave for run time under its class, and so needs to know no axis."""

    def __init__(self, topology: Topology) -> None:
        self.topology = topology
        self._parts: dict[type, Any] = {}

    def add(self, part: object) -> None:
        self._parts[type(part)] = part

    def get(self, kind: type[Part]) -> Part | None:
        return self._parts.get(kind)

    def require(self, kind: type[Part]) -> Part:
        return self._parts[kind]

    def attach(self, model: nn.Module) -> None:
        vars(model)[_ATTRIBUTE] = self


def state_of(model: nn.Module) -> ParallelState | None:
    """None for a plain model. Looks through wrappers."""
    return next((vars(part)[_ATTRIBUTE] for part in model.modules() if _ATTRIBUTE in vars(part)), None)


def without_peft(model: Any) -> Any:
    """The split model in a `PeftModel`, which has the adapters. Anything else stays as it is."""
    is_wrapper = hasattr(type(model), "get_base_model") and state_of(model)
    return model.get_base_model() if is_wrapper else model


def compute_device(model: nn.Module) -> torch.device:
    """Under offload that is not where the weights rest."""
    state = state_of(model)
    return state.topology.device if state else next(model.parameters()).device
