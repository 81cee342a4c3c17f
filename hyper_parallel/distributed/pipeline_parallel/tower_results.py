"""In an ordinary call every stage gets what the first stage's tower gives: features and pixel gradients."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from transformers.utils import ModelOutput

from hyper_parallel.distributed.pipeline_parallel.stage import Stage


def tracked_pixels(stage: Stage, call: Mapping[str, Any]) -> dict[str, Tensor]:
    """The tower's inputs that need a gradient."""
    others = stage.tower.without_images(call) if stage.tower else call
    return {
        name: call[name]
        for name in sorted(call.keys() - others.keys())
        if isinstance(call[name], Tensor) and call[name].requires_grad and torch.is_grad_enabled()
    }


def sharing_pixel_gradients(stage: Stage, call: dict[str, Any]) -> dict[str, Any]:
    if not (pixels := tracked_pixels(stage, call)):
        return call
    shared = _GradientsOfTheFirst.apply(stage.topology.group("pp"), *pixels.values())
    return call | dict(zip(pixels, shared, strict=True))


def tower_outputs(stage: Stage, call: Mapping[str, Any], output: Any) -> dict[str, Any]:
    """By their fields in the first stage's `output`. All stages take one loss, so copies need no graph."""
    if not stage.tower or stage.tower.without_images(call).keys() == call.keys():
        return {}
    own = {name: each for name, each in output.items() if isinstance(each, ModelOutput)}
    box = [_moved(own, "cpu") if stage.is_first else None]
    dist.broadcast_object_list(box, group=stage.topology.group("pp"), group_src=0)
    return own if stage.is_first else _moved(box[0], stage.topology.device)


def _moved(value: Any, device: torch.device | str) -> Any:
    if isinstance(value, Tensor):
        return value.detach().to(device, copy=True)  # a view would be pickled with all of its base
    if isinstance(value, dict):
        return type(value)(**{name: _moved(each, device) for name, each in value.items()})
    return type(value)(_moved(each, device) for each in value) if isinstance(value, list | tuple) else value


class _GradientsOfTheFirst(torch.autograd.Function):
    """Forward: nothing. Backward: a broadcast."""

    @staticmethod
    def forward(ctx: Any, group: ProcessGroup, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.group = group
        return tuple(each.view_as(each) for each in inputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        shared = [each.clone(memory_format=torch.contiguous_format) for each in gradients]
        for each in shared:
            dist.broadcast(each, group=ctx.group, group_src=0)
        return None, *shared
