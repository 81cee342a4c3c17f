"""What runs on a rank: the only part of the oracle that meets the library's rules."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.graph import GradientEdge
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from conformance.checks.layout_oracle import pieces
from conformance.checks.layout_oracle.examples import (
    OUTPUT,
    Example,
    Held,
    Observation,
    Place,
    Places,
    name_after_call,
    name_gradient,
)


def ruled_ops() -> list[str]:
    from hyper_parallel.core import shard  # here, so that the judge's process never loads a rule

    return shard.ruled_ops()


def observe(examples: Sequence[Example]) -> list[Observation]:
    return [_observe(example) for example in examples]


def _observe(example: Example) -> Observation:
    from hyper_parallel.core.shard import dispatch

    wholes = zip(pieces.whole_inputs(example), example.operands, strict=True)
    inputs = [
        _distribute(example, whole, operand.places, number, example.with_gradients)
        for number, (whole, operand) in enumerate(wholes)
    ]
    # Taken now, since an op in place moves its target to another node.
    edges = {name_gradient(n): GradientEdge(each.grad_fn, 0) for n, each in enumerate(inputs) if each.grad_fn}
    try:
        output = dispatch(example.function, *example.args_with(inputs), **example.kwargs)
    except (ValueError, NotImplementedError) as refusal:
        return Observation(refusal=str(refusal))
    except Exception as error:
        return Observation(error=f"{type(error).__name__}: {error}")
    try:
        seen = {OUTPUT: output, **{name_after_call(n): each for n, each in enumerate(inputs)}}
        tensors = {name: _held(name, tensor) for name, tensor in seen.items()}
        if edges:
            places = tuple(None if isinstance(place, str) else place for place in tensors[OUTPUT].places)
            incoming = _distribute(example, pieces.whole_output_gradient(example, output.shape), places)
            gradients = torch.autograd.grad(output, list(edges.values()), incoming, allow_unused=True)
            tensors |= {name: _held(name, each) for name, each in zip(edges, gradients, strict=True)}
    except Exception as error:
        return Observation(error=f"{type(error).__name__}: {error}")
    return Observation(tensors=tensors)


@functools.cache
def _mesh(shape: tuple[int, ...]) -> DeviceMesh:
    return init_device_mesh("cpu", shape, mesh_dim_names=tuple(f"axis{axis}" for axis in range(len(shape))))


def _distribute(
    example: Example, whole: Tensor, places: Places, number: int = 0, tracked: bool = False
) -> DTensor:
    coordinate = pieces.coordinates(example.mesh)[dist.get_rank()]
    local = pieces.piece_of(whole, places, example.mesh, coordinate, seed=example.seed + 2 + number)
    local.requires_grad_(tracked and local.is_floating_point())
    placements = [_placement(place) for place in places]
    return DTensor.from_local(
        local, _mesh(example.mesh), placements, shape=whole.shape, stride=whole.stride()
    )


def _held(name: str, tensor: Any) -> Held:
    if not isinstance(tensor, DTensor):
        raise TypeError(f"{name} is {'missing' if tensor is None else 'no DTensor'}")
    with torch.no_grad():
        local = tensor.to_local()
        places = tuple(map(_place, tensor.placements))
        return Held(tuple(tensor.shape), places, local.dtype, tuple(local.shape), local.flatten().tolist())


def _placement(place: Place) -> Placement:
    return Replicate() if place is None else Shard(place) if isinstance(place, int) else Partial(place)


def _place(placement: Placement) -> Place:
    if type(placement) is Shard:
        return placement.dim
    if type(placement) is Partial and placement.reduce_op in ("sum", "avg", "max", "min"):
        return placement.reduce_op
    if type(placement) is Replicate:
        return None
    raise TypeError(f"the oracle can't read the placement {placement!r}")
