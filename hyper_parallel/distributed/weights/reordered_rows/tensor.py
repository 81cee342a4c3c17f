"""A DTensor that knows that its shards hold the rows in another order, and shows them in the right one.

No placement can say that order, so the class does, and passes it on to gradients, copies and an optimizer's
state. A plain DTensor is always in the right order.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate

from hyper_parallel.core.shard.dtensors import shard_of, with_shard
from hyper_parallel.distributed.weights.boxes import Part, in_order, part_of
from hyper_parallel.distributed.weights.dcp_items import chunk_of, write_item
from hyper_parallel.distributed.weights.reordered_rows.operators import (
    ignores_row_order,
    works_on_lists,
    written_by,
)
from hyper_parallel.distributed.weights.reordered_rows.torch_internals import allow_foreach

Kind = type[DTensor]
_GRAD: Any = Tensor.grad


class ReorderedDTensor(DTensor):
    """The shards, joined, hold the ranges of rows in `order`. Each order has a subclass: see `kind_for`."""

    order: ClassVar[tuple[range, ...]]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _dispatch(func, args, kwargs or {})

    def redistribute(
        self,
        device_mesh: DeviceMesh | None = None,
        placements: Sequence[Placement] | None = None,
        **options: Any,
    ) -> DTensor:
        """`full_tensor` comes here too."""
        if tuple(placements or ()) == self.placements:
            moved = relabelled(self, DTensor).redistribute(device_mesh, placements, **options)
            return relabelled(moved, type(self))
        return _whole(self, DTensor).redistribute(device_mesh, placements, **options)

    def to_local(self, **options: Any) -> Tensor:
        needs_gradient = self.requires_grad and torch.is_grad_enabled()
        return DTensor.to_local(relabelled(self, DTensor) if needs_gradient else self, **options)

    @property
    def grad(self) -> Tensor | None:
        if type(found := _GRAD.__get__(self)) is DTensor:  # from a term of the user's own in the loss
            _GRAD.__set__(self, converted(found, type(self)))
        return _GRAD.__get__(self)

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        _GRAD.__set__(self, converted(value, type(self)) if isinstance(value, DTensor) else value)

    @grad.deleter
    def grad(self) -> None:
        _GRAD.__delete__(self)

    @classmethod
    def __tensor_unflatten__(cls, *pieces: Any) -> DTensor:
        """`torch.compile` takes a tensor apart, and puts it together again with this."""
        tensor = DTensor.__tensor_unflatten__(*pieces)
        tensor.__class__ = cls
        return tensor

    def __reduce_ex__(self, protocol: Any) -> Any:
        plain = _as(self, DTensor).requires_grad_(self.requires_grad)
        vars(plain).update(vars(self))
        return _unpickle, (plain, [(rows.start, rows.stop) for rows in self.order])

    # torch.distributed.checkpoint asks a tensor for its chunks through these three.

    def __create_write_items__(self, fqn: str, object: Any) -> Any:
        return [write_item(fqn, part) for part in parts_of(self)]

    def __create_chunk_list__(self) -> Any:
        return [chunk_of(part) for part in parts_of(self)]

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        return next(part.values for part in parts_of(self) if part.box.offsets == tuple(index.offset))


class ReadOnly(DTensor):
    """Stands for a view across shards or reordered rows. It is a copy, so a write to it would be lost."""

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _dispatch(func, args, kwargs or {})


@functools.cache
def kind_for(order: tuple[range, ...]) -> Kind:
    kind = type(ReorderedDTensor.__name__, (ReorderedDTensor,), {"order": order})
    allow_foreach(kind)
    return kind


def parts_of(tensor: Tensor) -> list[Part]:
    """What this rank holds of any tensor, each part at its right place in the whole."""
    held = part_of(tensor)
    return list(in_order(held, tensor.order)) if isinstance(tensor, ReorderedDTensor) else [held]


def converted(tensor: DTensor, kind: Kind) -> DTensor:
    """The same values and placements, with shards in the order of `kind`. Every rank calls this."""
    if _order_of(type(tensor)) == _order_of(kind):
        return tensor
    placements = [Replicate() if each.is_partial() else each for each in tensor.placements]
    return relabelled(_whole(tensor, kind).redistribute(placements=placements), kind)


def relabelled(tensor: DTensor, kind: Kind) -> DTensor:
    """The same shards, said to be in the order of `kind`."""
    return tensor if type(tensor) is kind else _Relabel.apply(tensor, kind)


class _Relabel(torch.autograd.Function):
    """Changes the class forward, and changes it back on the gradient."""

    @staticmethod
    def forward(ctx: Any, tensor: DTensor, kind: Kind) -> DTensor:
        ctx.kinds = type(tensor), kind
        return _as(tensor, kind)

    @staticmethod
    def backward(ctx: Any, gradient: DTensor) -> tuple[DTensor, None]:
        before, after = ctx.kinds
        return relabelled(converted(gradient, after), before), None


def _as(tensor: DTensor, kind: Kind) -> DTensor:
    """`relabelled`, unknown to autograd."""
    result = with_shard(tensor, shard_of(tensor), tensor.placements)
    result.__class__ = kind
    return result


def _order_of(kind: Kind) -> tuple[range, ...] | None:
    return kind.order if issubclass(kind, ReorderedDTensor) else None


def _whole(tensor: DTensor, kind: Kind) -> DTensor:
    """Replicated, as a plain DTensor with its rows in the order of `kind`."""
    whole = relabelled(tensor, DTensor).full_tensor()
    held, wanted = (
        torch.cat([torch.arange(rows.start, rows.stop) for rows in _order_of(each) or [range(len(whole))]])
        for each in (type(tensor), kind)
    )
    return DTensor.from_local(whole[held.argsort()[wanted].to(whole.device)], tensor.device_mesh)


def _unpickle(plain: DTensor, order: list[tuple[int, int]]) -> DTensor:
    plain.__class__ = kind_for(tuple(range(*rows) for rows in order))
    return plain


torch.serialization.add_safe_globals([_unpickle])


def _dispatch(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Runs on the shards as they lie where the order doesn't matter, and else on copies in the right one."""
    written = written_by(operator, args, kwargs)
    if any(isinstance(each, ReadOnly) for each in written):
        raise NotImplementedError(
            f"{operator} can't write through a view of a fused weight, or a view across a weight's shards; "
            "assign by index, as in weight[rows] = values, or weight[rows] = weight[rows] * 2"
        )
    values, by_index = [*args, *kwargs.values()], works_on_lists(operator, args)
    if by_index:
        lists = [each for each in values if isinstance(each, list | tuple) and each]
        leaders = [_leader(operands) for operands in zip(*lists, strict=True)]
    else:
        leaders = [_leader(values) if ignores_row_order(operator, args, kwargs) else None]
    to_write_back = []

    def kind_at(index: int, tensor: DTensor) -> Kind:
        leader = leaders[index if by_index else 0]
        if leader is not None and (tensor.ndim, tensor.shape[:1]) == (leader.ndim, leader.shape[:1]):
            return type(leader)
        return DTensor

    def operand(index: int, tensor: DTensor) -> DTensor:
        aligned = converted(tensor, kind_at(index, tensor))
        if aligned is not tensor and any(each is tensor for each in written):
            to_write_back.append((tensor, aligned))
        return _as(aligned, DTensor)

    def output(index: int, tensor: DTensor) -> DTensor:
        kind = kind_at(index, tensor)
        return _as(tensor, ReadOnly if operator.is_view and kind is DTensor else kind)

    result = operator(
        *(_mapped(operand, each) for each in args),
        **{name: _mapped(operand, each) for name, each in kwargs.items()},
    )
    for tensor, aligned in to_write_back:
        _as(tensor, DTensor).copy_(_as(converted(aligned, type(tensor)), DTensor))
    return _mapped(output, result)


def _leader(operands: Iterable[Any]) -> ReorderedDTensor | None:
    """The operand whose order the others take. One that is broadcast has its rows along another dimension."""
    tensors = [each for each in operands if isinstance(each, Tensor)]
    ndim = max((each.ndim for each in tensors), default=0)
    return next((each for each in tensors if isinstance(each, ReorderedDTensor) and each.ndim == ndim), None)


def _mapped(function: Callable[[int, DTensor], DTensor], value: Any, index: int = 0) -> Any:
    if isinstance(value, list | tuple):
        return type(value)([_mapped(function, each, index) for index, each in enumerate(value)])
    return function(index, value) if isinstance(value, DTensor) else value
