"""What `parallelize` would make of a model, which is split on the meta device as each stage's first rank."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

from hyper_parallel.core.mesh import AXES
from hyper_parallel.distributed.common.options import Options
from hyper_parallel.distributed.common.topology import Topology
from hyper_parallel.distributed.weights.local_view import viewed_parameters
from hyper_parallel.distributed.weights.parameters import local_part
from hyper_parallel.splitting import Instructions, check_setup, split
from hyper_parallel.tools.pretend_ranks import pretending_to_be
from hyper_parallel.tools.step_collectives import collectives_of_a_step

MAX_RANKS = 2**17


def plan_model(
    build: Callable[[], Any], sizes: Mapping[str, int], recipe: str | None, rows: int, length: int
) -> dict[str, Any]:
    """`sizes` has the axes and options. A data shard's batch has `rows` of `length` tokens.

    The first rank of a stage holds the most, since shards are cut as `torch.chunk` cuts.
    """
    axes = {axis: sizes[axis] for axis in AXES if axis in sizes}
    options = Options(sizes.get("ep", 1), bool(sizes.get("sp")), sizes.get("encoder_cp", 1))
    ranks, stages = math.prod(axes.values()), list[dict[str, Any]]()
    parameters: dict[str, dict[str, Any]] = {}
    instructions: Instructions | None = None
    if ranks > MAX_RANKS:
        raise ValueError(f"the mesh has {ranks} ranks, and the limit is {MAX_RANKS}")
    for stage, rank in enumerate(range(0, ranks, ranks // axes.get("pp", 1))):
        with pretending_to_be(rank, ranks):
            mesh, model = init_device_mesh("cpu", tuple(axes.values()), mesh_dim_names=tuple(axes)), build()
            check_setup(mesh, options)
            total = sum(each.numel() for each in model.parameters())
            instructions = instructions or Instructions.of(recipe, model.config).without_ranks(
                model, options.sizes(Topology(mesh))
            )
            model, plan = split(model, mesh, instructions, options, from_first_rank=False)
            remarks, held = _remarks(model), 0
            for name, weight in model.named_parameters():
                parameters[name] = _describe(weight) | {"stage": stage, "note": remarks.get(weight)}
                held += parameters[name]["bytes_on_rank"]
            calls: Counter[tuple[str, str, str]] = Counter()
            sent: Counter[tuple[str, str, str]] = Counter()
            for each in collectives_of_a_step(model, plan, rows, length):
                calls[each[:3]] += 1
                sent[each[:3]] += each.bytes
        collectives = [
            {"op": op, "over": over, "purpose": purpose, "count": count, "bytes": sent[op, over, purpose]}
            for (op, over, purpose), count in calls.items()
        ]
        stages.append({"rank": rank, "bytes_on_rank": held, "collectives": collectives})
    return {
        "mesh": dict(sizes),
        "ranks": ranks,
        "parameter_count": total,
        "bytes_on_rank": max(stage["bytes_on_rank"] for stage in stages),
        "batch": [rows, length],
        "stages": stages,
        "parameters": parameters,
    }


def _describe(weight: Tensor) -> dict[str, Any]:
    """`layout` has for each dimension the axes that cut it, as `Layout` writes them."""
    cuts: list[list[str]] = [[] for _ in weight.shape]
    if isinstance(weight, DTensor):
        mesh = weight.device_mesh
        # `fully_shard` comes first in the mesh, but cuts last.
        for axis, size, placement in reversed(
            [*zip(mesh.mesh_dim_names or (), mesh.shape, weight.placements, strict=True)]
        ):
            if size > 1 and not placement.is_replicate():
                cuts[placement.dim].append(axis)  # type: ignore[attr-defined]
    local = local_part(weight.detach())
    return {
        "shape": list(weight.shape),
        "dtype": str(weight.dtype).removeprefix("torch."),
        "layout": [axes[0] if len(axes) == 1 else axes or "None" for axes in cuts],
        "local_shape": list(local.shape),
        "bytes_on_rank": local.numel() * local.element_size(),
    }


def _remarks(model: nn.Module) -> dict[Tensor, str]:
    uses = {getattr(module, name): view.uses[name] for module, view, name in viewed_parameters(model)}
    return {
        weight: "rows reordered by rank" if use.order else "whole on each tp rank, which uses a slice"
        for weight, use in uses.items()
        if use.order or use.ranges
    }
