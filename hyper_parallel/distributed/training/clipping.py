"""Clips gradients by the norm that the unsplit model's would have."""

import math
from collections import defaultdict
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from hyper_parallel.distributed.pipeline_parallel.stage import Stage, stage_holding, stage_of
from hyper_parallel.distributed.weights.parameters import local_part


@torch.no_grad()
def clip_grad_norm_(
    parameters: nn.Module | Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> Tensor:
    """As torch's function, on a model or its parameters. Every rank calls it, and gets the same norm.

    Each element counts once, however many ranks or stages hold it.
    """
    norm_type = float(norm_type)
    if not norm_type > 0:
        raise ValueError(f"norm_type={norm_type!r} is not above 0")
    if not max_norm >= 0:
        raise ValueError(f"max_norm={max_norm!r} is not 0 or more")
    if isinstance(parameters, nn.Module):
        stage, weights = stage_of(parameters), list[Tensor](parameters.parameters())
    else:
        weights = list(dict.fromkeys([parameters] if isinstance(parameters, Tensor) else parameters))
        stage = stage_holding(weights)
    # A stage may be frozen as a whole.
    if not any(stage.topology.gather(len(weights), "pp") if stage else [len(weights)]):
        raise ValueError("parameters is empty; pass the model, or a generator that has not been used")
    norm = _total_norm(weights, stage, norm_type)
    if error_if_nonfinite and not norm.isfinite():
        raise RuntimeError(f"the gradients' norm is {norm.item()}, so they can't be clipped")
    factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
    for weight in weights:
        if weight.grad is not None:
            local_part(weight.grad).mul_(
                factor.to(weight.grad.device)
            )  # with offload only some are on the CPU
    return norm


def _total_norm(weights: list[Tensor], stage: Stage | None, norm_type: float) -> Tensor:
    is_max, copies = math.isinf(norm_type), set(stage.ties.copies() if stage else ())
    like = next(stage.model.parameters()) if stage else weights[0]
    wide = torch.promote_types(like.dtype, torch.float32)
    zero = torch.zeros((), dtype=wide, device=like.device)
    by_mesh: dict[DeviceMesh | None, list[Tensor]] = defaultdict(lambda: [zero])
    for weight in weights:
        norms = by_mesh[weight.device_mesh if isinstance(weight, DTensor) else None]
        if weight.grad is not None and weight not in copies and _counts_here(weight):
            dtype = torch.promote_types(weight.dtype, wide)
            norms.append(torch.linalg.vector_norm(local_part(weight.grad), norm_type, dtype=dtype).to(zero))

    def combined(norms: Iterable[Tensor], groups: Iterable[dist.ProcessGroup]) -> Tensor:
        """Gathers rather than reduces: every rank adds in the same order, and a maximum keeps its NaN."""
        norm = torch.stack(list(norms))
        for group in groups:
            own = norm.amax() if is_max else torch.linalg.vector_norm(norm, norm_type)
            norm = own.new_empty(group.size())
            dist.all_gather(list(norm.split(1)), own.reshape(1), group=group)
        return norm.amax() if is_max else torch.linalg.vector_norm(norm, norm_type)

    on_stage = [combined(norms, mesh.get_all_groups() if mesh else ()) for mesh, norms in by_mesh.items()]
    return combined(on_stage or [zero], stage.topology.groups("pp") if stage else ())


def _counts_here(weight: Tensor) -> bool:
    """Of the ranks that hold the same elements, the first counts them."""
    if not isinstance(weight.grad, DTensor):
        return bool(weight.numel())
    places = zip(weight.grad.placements, weight.grad.device_mesh.get_coordinate() or (), strict=True)
    if any(placement.is_partial() for placement in weight.grad.placements):
        raise ValueError(f"parameters has a gradient with a pending sum: {weight.grad.placements}")
    return bool(local_part(weight.grad).numel()) and not any(
        place.is_replicate() and at for place, at in places
    )
