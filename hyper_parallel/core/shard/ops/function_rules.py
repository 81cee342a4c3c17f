"""Rules written as a pure function with the op's own signature, which gets an `Operand` for each tensor."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from hyper_parallel.core.layout import REDUCTIONS, Layout
from hyper_parallel.core.shard.arguments import Args, Kwargs, map_tensors, tensors_in, unwrap
from hyper_parallel.core.shard.dtensors import layout_of
from hyper_parallel.core.shard.errors import LayoutError
from hyper_parallel.core.shard.operands import Operand
from hyper_parallel.core.shard.ops.parallel_ops import DistributedOp, Inferred, Preprocessed


@dataclass(frozen=True)
class Verdict:
    """`local(func, *args, **kwargs)` runs on the local tensors in place of the op."""

    layouts: Layout | Sequence[Layout]
    local: Callable[..., Any] | None = None


Infer = Callable[..., Layout | Verdict]


class FunctionRule(DistributedOp):
    """A plain tensor beside a DTensor counts as a replica. `cache_values`: `[args, kwargs]`."""

    # `labels.follow` refuses whichever the function doesn't let through.
    sound_for = REDUCTIONS

    def __init__(self, op_name: str, infer: Infer, owners: Sequence[Any] = ()) -> None:
        super().__init__(op_name)
        self.infer, self.owners = infer, tuple(owners) or self.owners
        self.has_own_preprocess = type(self).preprocess is not FunctionRule.preprocess

    def preprocess(self, args: Args, kwargs: Kwargs) -> Preprocessed:
        first = next(tensor for tensor in tensors_in((args, kwargs)) if isinstance(tensor, DTensor))
        mesh, coordinate = layout_of(first), tuple(first.device_mesh.get_coordinate() or ())
        assert mesh is not None

        def describe(tensor: Tensor) -> Operand:
            layout = layout_of(tensor) or mesh.with_splits([()] * tensor.ndim)
            return Operand(layout, tuple(tensor.shape), tensor.dtype, coordinate)

        call = (args, kwargs)
        local_args, local_kwargs = self.localize(*call) if self.has_own_preprocess else unwrap(call, [], [])
        return local_args, local_kwargs, list(map_tensors(describe, call))

    def infer_layout(self, cache_values: Sequence[Any]) -> Inferred:
        args, kwargs = cache_values
        signature = _signature(self.infer)
        try:
            call = signature.bind(*args, **{name: each for name, each in kwargs.items() if name != "out"})
        except TypeError as error:
            raise self.refusal(str(error), f"the rule takes {', '.join(signature.parameters)}") from None
        call.arguments.update({name: _named(value, name) for name, value in call.arguments.items()})
        try:
            verdict = self.infer(*call.args, **call.kwargs)
        except LayoutError as error:
            raise self.refusal(error.problem, error.remedy) from None
        layouts, local = (verdict, None) if isinstance(verdict, Layout) else (verdict.layouts, verdict.local)
        return (layouts,) if isinstance(layouts, Layout) else tuple(layouts), local

    def get_expand_impl(
        self, func: Callable[..., Any], infer_result: Inferred, cache_values: Sequence[Any]
    ) -> Callable[..., Any] | None:
        local = infer_result[1]
        return functools.partial(local, func) if local else None


def rules(infer: Infer, names: str, owners: Sequence[Any] = ()) -> list[DistributedOp]:
    """`owners`: where to look the names up, if a namesake elsewhere takes other arguments."""
    return [FunctionRule(name, infer, owners) for name in names.split()]


def unless_empty(own_shape: Sequence[int], autocasts: bool = False) -> Callable[..., Any] | None:
    """For kernels that can't take an empty shard. The result stays in the graph, as on the other ranks."""
    if 0 not in own_shape:
        return None

    def empty(func: Callable[..., Any], *args: Any, **kwargs: Any) -> Tensor:
        first, *others = tensors_in((args, kwargs))
        nothing = first.flatten()[:0]
        for other in others:
            nothing = nothing + other.flatten()[:0].to(first.dtype)
        device = first.device.type
        if autocasts and torch.is_autocast_enabled(device) and first.dtype != torch.float64:
            nothing = nothing.to(torch.get_autocast_dtype(device))
        return nothing.reshape(own_shape)

    return empty


_signature = functools.cache(inspect.signature)


def _named(value: Any, name: str) -> Any:
    if isinstance(value, Operand):
        return replace(value, name=name)
    if isinstance(value, dict):
        return {key: _named(item, key) for key, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(_named(item, f"{name}[{number}]") for number, item in enumerate(value))
    return value
