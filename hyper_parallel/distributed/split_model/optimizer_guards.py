"""Keeps torch's optimizers, loss scaler and clipping from going silently wrong on a split model.

The last two offer no hook. So two private functions of torch are wrapped, here and nowhere else.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.utils import clip_grad
from torch.optim.optimizer import register_optimizer_step_pre_hook

from hyper_parallel.distributed.pipeline_parallel.stage import stage_holding, stage_of, unfinished_ties

_REPLACED, _STAGE = "_hyper_parallel_replaced", "_hyper_parallel_stage"


def guard_optimizers(unsplit: nn.Module) -> None:
    """Takes the model while it still has the parameters that splitting will replace."""
    _install()
    for weight in unsplit.parameters():
        vars(weight)[_REPLACED] = True


def note_stage(optimizer: torch.optim.Optimizer, model: nn.Module) -> None:
    """An optimizer with nothing to train doesn't say which of a process's pipelines it belongs to."""
    vars(optimizer)[_STAGE] = stage_of(model)


@functools.cache
def _install() -> None:
    register_optimizer_step_pre_hook(_refuse_replaced_weights)
    register_optimizer_step_pre_hook(_refuse_half_a_gradient)
    scaler: Any = torch.amp.GradScaler
    scaler._unscale_grads_ = _agreeing_on_overflow(scaler._unscale_grads_)
    clip_grad._clip_grads_with_norm_ = _refusing_a_stage(clip_grad._clip_grads_with_norm_)


def _weights_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def _refuse_replaced_weights(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    """Some other model may share them, and then gives them gradients."""
    replaced = [
        each for each in _weights_of(optimizer) if getattr(each, _REPLACED, False) and each.requires_grad
    ]
    if replaced and all(each.grad is None for each in replaced):
        raise RuntimeError(
            "the optimizer holds parameters that parallelize has replaced, so it would train nothing; "
            "make it after parallelize"
        )


def _refuse_half_a_gradient(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    if (tied := set(unfinished_ties())) and not tied.isdisjoint(_weights_of(optimizer)):
        raise RuntimeError(
            "under pp a tied weight has its whole gradient only when the backward pass has ended; "
            "step its optimizer after backward(), and not in a hook"
        )


def _agreeing_on_overflow(unscale: Callable[..., Any]) -> Callable[..., Any]:
    """All ranks must skip a step, or none. DTensor agrees only on the axes that split the first gradient."""

    @functools.wraps(unscale)
    def unscale_together(scaler: Any, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        overflow_by_device = unscale(scaler, optimizer, *args, **kwargs)
        weights = _weights_of(optimizer)
        meshes = dict.fromkeys(weight.device_mesh for weight in weights if isinstance(weight, DTensor))
        groups = [group for mesh in meshes for group in mesh.get_all_groups()]
        if stage := vars(optimizer).get(_STAGE) or stage_holding(weights):
            weights = weights or [next(stage.model.parameters())]  # a stage may have nothing to train
            groups += stage.topology.groups("pp")
        if not groups:
            return overflow_by_device
        device = weights[0].device
        overflow = sum(
            (each.to(device) for each in overflow_by_device.values()), torch.zeros((), device=device)
        )
        for group in groups:
            dist.all_reduce(overflow, dist.ReduceOp.MAX, group)
        return {device: overflow}

    return unscale_together


def _refusing_a_stage(scale_gradients: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(scale_gradients)
    def scale_unless_staged(parameters: Iterable[Tensor], *args: Any, **kwargs: Any) -> None:
        if (weights := list(parameters)) and stage_holding(weights):
            raise RuntimeError(
                "under pp, torch's clip_grad_norm_ would clip each stage by its own norm; "
                "call hyper_parallel.clip_grad_norm_ in its place"
            )
        scale_gradients(weights, *args, **kwargs)

    return scale_unless_staged
