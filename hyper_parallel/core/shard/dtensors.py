"""Between DTensors, local tensors and layouts. Uses private parts of a DTensor.

The public `from_local` and `to_local` are autograd functions, and each costs more than a whole dispatch.
"""

import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

from hyper_parallel.core.layout import Layout
from hyper_parallel.core.placements import PendingExtreme

# All of a DTensor but its values.
Spec = DTensorSpec

CACHE_LIMIT = 8192
# An entry keeps the mesh or spec whose id is in its key, so that no other can take that id.
_tokens_by_value: dict[Hashable, tuple[DeviceMesh, object]] = {}
_tokens_by_id: dict[int, tuple[Spec, TensorMeta | None, object]] = {}

# The local tensor itself, unknown to autograd.
shard_of: Callable[[DTensor], Tensor] = operator.attrgetter("_local_tensor")


def layout_of(value: Any) -> Layout | None:
    """A DTensor's layout, and None for anything else. Unnamed mesh axes are `axis0`, `axis1`, ..."""
    if not isinstance(value, DTensor):
        return None
    spec = value._spec
    if spec.shard_order not in (None, _default_order(spec.placements)):
        raise ValueError(f"shard_order={spec.shard_order} is not the order that {spec.placements} says")
    names = spec.mesh.mesh_dim_names or tuple(f"axis{number}" for number in range(spec.mesh.ndim))
    return _layout(tuple(spec.mesh.shape), tuple(names), spec.placements, len(spec.shape))


def token_of(tensor: DTensor) -> object:
    """Quick to hash, and shared only by DTensors that differ in nothing but their values."""
    spec = tensor._spec
    known = _tokens_by_id.get(id(spec))
    if known is not None and known[1] is spec.tensor_meta:
        return known[2]
    for tokens in (_tokens_by_id, _tokens_by_value):
        if len(tokens) >= CACHE_LIMIT:
            tokens.clear()
    # By identity, since an equal mesh may belong to a process group that has ended.
    value = (id(spec.mesh), spec.placements, spec.shard_order, spec.tensor_meta)
    _, token = _tokens_by_value.setdefault(value, (spec.mesh, object()))
    _tokens_by_id[id(spec)] = (spec, spec.tensor_meta, token)
    return token


def with_shard(like: DTensor, local: Tensor, placements: tuple[Placement, ...]) -> DTensor:
    """A DTensor of the class, mesh, shape and dtype of `like`. Unknown to autograd."""
    spec = like._spec
    if placements != spec.placements:
        spec = DTensorSpec(spec.mesh, placements, spec.tensor_meta)
    return DTensor.__new__(type(like), local, spec, requires_grad=False)


def make_spec(
    mesh: DeviceMesh, layout: Layout, shape: Sequence[int], stride: Sequence[int], dtype: torch.dtype
) -> Spec:
    placements = placements_of(layout)
    if dtype.is_floating_point:
        placements = tuple(
            PendingExtreme(reduction) if reduction in ("max", "min") else placement
            for placement, reduction in zip(placements, layout.partial, strict=True)
        )
    return DTensorSpec(mesh, placements, TensorMeta(torch.Size(shape), tuple(stride), dtype))


def wrap(local: Tensor, spec: Spec) -> DTensor:
    """Unknown to autograd. DTensor's `__init__` does nothing, slowly."""
    return DTensor.__new__(DTensor, local, spec, requires_grad=False)


def wrap_in(shell: DTensor, local: Tensor, spec: Spec) -> DTensor:
    """`wrap`, into a tensor of DTensor's class that keeps only what autograd knows of it."""
    shell._local_tensor, shell._spec = local, spec
    shell.data = wrap(local, spec)
    return shell


@functools.lru_cache(maxsize=CACHE_LIMIT)
def placements_of(layout: Layout) -> tuple[Placement, ...]:
    return layout.to_placements()


@functools.lru_cache(maxsize=CACHE_LIMIT)
def _layout(
    mesh_shape: tuple[int, ...], names: tuple[str, ...], placements: tuple[Placement, ...], ndim: int
) -> Layout:
    return Layout(mesh_shape, names).from_placements(placements, ndim)


_default_order = functools.lru_cache(maxsize=CACHE_LIMIT)(DTensorSpec.compute_default_shard_order)
