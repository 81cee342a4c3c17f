"""Who steps on a rank: the judge with an optimizer of its own, or the port."""

from typing import Any

import torch
from torch import Tensor, nn

from conformance.checks.step.schedules import every_gradient
from conformance.ports.contract import OptimizerSettings, hooks_of
from conformance.worker import local_state, on_rank
from conformance.worker.tensors import plain_copy, whole

NO_CLIPPING = 1e12


def new_optimizer(settings: OptimizerSettings) -> Any:
    """For the port that is built. None if it has its own."""
    built = on_rank.built()
    if "optimizer_step" in hooks_of(built.port):
        return None
    factors = built.port.rescaled_weights(built.model)
    by_factor: dict[float, list[nn.Parameter]] = {}
    for name, parameter in local_state.at_rest(built.model).named_parameters():
        by_factor.setdefault(factors.get(name, 1), []).append(parameter)
    built.model.zero_grad()
    rate = settings.learning_rate
    return settings.sgd({"params": group, "lr": rate * factor**2} for factor, group in by_factor.items())


def take_step(optimizer: torch.optim.Optimizer | None, max_norm: float | None) -> Tensor | None:
    """Returns the gradients' norm, where the port gives it."""
    built = on_rank.built()
    if optimizer is None:
        norm = built.port.optimizer_step(built.model)
        return None if norm is None else _as_scalar(norm)
    norm = clipped_norm(max_norm) if max_norm else None
    every_gradient(local_state.at_rest(built.model))
    optimizer.step()
    optimizer.zero_grad()
    return norm


def clipped_norm(max_norm: float) -> Tensor:
    built = on_rank.built()
    return _as_scalar(built.port.clip_gradients(built.model, max_norm))


def _as_scalar(norm: Tensor | float) -> Tensor:
    return plain_copy(torch.as_tensor(whole(norm)).squeeze())
