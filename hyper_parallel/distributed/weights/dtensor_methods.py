"""Everyday calls on a split weight or its gradient, which DTensor gets wrong, mostly without a word.

A DTensor has no hook for them, and gradients and `.data` are new objects. So the methods are replaced on the
class, and act on tensors with the mesh and the shape of a weight. Any other DTensor gets torch's own.
"""

import functools
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor

from hyper_parallel.core.shard.dtensors import shard_of
from hyper_parallel.distributed.weights.reordered_rows.tensor import ReadOnly

_DATA: Any = Tensor.data
# By a mesh's hash, since the mesh itself would keep its process groups alive.
_shapes: dict[int, set[torch.Size]] = {}


def mend_weight_methods(model: nn.Module) -> None:
    _install()
    for weight in model.parameters():
        if isinstance(weight, DTensor):
            _shapes.setdefault(hash(weight.device_mesh), set()).add(weight.shape)


@functools.cache
def _install() -> None:
    kind: Any = DTensor
    kind.data = property(_for_weights(_alias, _DATA.__get__), _for_weights(_set_data, _DATA.__set__))
    methods: dict[str, Callable[..., Any]] = {"detach": _alias, "__setitem__": _set_items}
    methods |= dict.fromkeys(("__getitem__", "narrow", "select"), _view)
    methods |= dict.fromkeys(("normal_", "uniform_"), _draw)
    for name, method in methods.items():
        setattr(kind, name, _for_weights(method, getattr(DTensor, name)))
    for name in ("item", "__bool__", "__float__", "__int__"):
        setattr(kind, name, _refusing_a_part(getattr(DTensor, name)))
    # Private. These are functions, and draw as the methods do once they are taken apart.
    kind._op_dispatcher._custom_op_handlers.update(
        {
            torch.ops.aten.randn_like.default: functools.partial(_draw_like, "normal_"),
            torch.ops.aten.rand_like.default: functools.partial(_draw_like, "uniform_"),
        }
    )


def _for_weights(ours: Callable[..., Any], torchs: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(torchs)
    def method(tensor: DTensor, /, *args: Any, **kwargs: Any) -> Any:
        if tensor.shape in _weight_shapes(tensor):
            return ours(torchs, tensor, *args, **kwargs)
        return torchs(tensor, *args, **kwargs)

    return method


def _weight_shapes(tensor: DTensor) -> Collection[torch.Size]:
    """Those on its mesh. None under a mode such as `strict_layouts`, which has rules of its own."""
    return () if torch.overrides.has_torch_function((tensor,)) else _shapes.get(hash(tensor.device_mesh), ())


def _refusing_a_part(read: Callable[[DTensor], Any]) -> Callable[[DTensor], Any]:
    """Reducing here would hang the usual logging, which only the first rank does."""

    @functools.wraps(read)
    def method(tensor: DTensor) -> Any:
        sizes = zip(tensor.placements, tensor.device_mesh.shape, strict=True)
        if any(placement.is_partial() and size > 1 for placement, size in sizes) and _weight_shapes(tensor):
            raise RuntimeError(
                "this number was reduced from a split tensor, and a rank has only its own part of it; "
                "call .full_tensor() on every rank first, as in weight.grad.norm().full_tensor().item()"
            )
        return read(tensor)

    return method


def _alias(make: Callable[..., DTensor], tensor: DTensor, *args: Any, **kwargs: Any) -> DTensor:
    """Under inference mode DTensor can't make a view of an ordinary tensor, as `state_dict` needs."""
    if torch.is_inference_mode_enabled() and not tensor.is_inference():
        with torch.inference_mode(False), torch.no_grad():
            return make(tensor, *args, **kwargs)
    return make(tensor, *args, **kwargs)


def _view(make: Callable[..., DTensor], tensor: DTensor, *args: Any, **kwargs: Any) -> DTensor:
    """DTensor cuts a view across shards from a gathered copy, so a write to it would be lost."""
    view = _alias(make, tensor, *args, **kwargs)
    if type(view) is DTensor and view._is_view() and not _share_storage(view, tensor):
        view.__class__ = ReadOnly
    return view


def _set_data(assign: Callable[..., None], tensor: DTensor, value: Tensor) -> None:
    """The assignment never reaches the shard. `weight.data -= step` ends in one that changes nothing."""
    if not isinstance(value, DTensor) or not _share_storage(value, tensor):
        raise NotImplementedError(
            "assigning to the .data of a split weight or gradient would leave its shards as they are; "
            "write .data.copy_(values), and keep earlier values with .data.clone()"
        )
    assign(tensor, value)


def _set_items(_: Any, tensor: DTensor, index: Any, value: Any) -> None:
    whole = tensor.full_tensor().clone()
    whole[tuple(map(_whole, index)) if isinstance(index, tuple) else _whole(index)] = _whole(value)
    tensor.copy_(DTensor.from_local(whole, tensor.device_mesh))


def _draw(fill: Callable[..., Tensor], tensor: DTensor, *args: Any, **kwargs: Any) -> DTensor:
    """The first rank's numbers. Left alone, one seed gives equal shards, and several unequal replicas."""
    mesh = tensor.device_mesh
    whole = fill(torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device), *args, **kwargs)
    tensor.copy_(distribute_tensor(whole, mesh, [Replicate()] * mesh.ndim))
    return tensor


def _draw_like(method: str, operator: Any, args: tuple[DTensor], kwargs: dict[str, Any]) -> DTensor:
    return getattr(torch.empty_like(*args, **kwargs), method)()


def _whole(value: Any) -> Any:
    return value.full_tensor() if isinstance(value, DTensor) else value


def _share_storage(one: DTensor, other: DTensor) -> bool:
    shard = shard_of(one)  # of another class while it is a collective's future result
    return type(shard) is Tensor and shard.untyped_storage() is shard_of(other).untyped_storage()
