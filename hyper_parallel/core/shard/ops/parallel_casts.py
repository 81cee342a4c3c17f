"""Casts, copies, tensors made in another's image, and reading values out."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from hyper_parallel.core.layout import Layout
from hyper_parallel.core.shard.arguments import Args, Kwargs, tensors_in
from hyper_parallel.core.shard.errors import LayoutError
from hyper_parallel.core.shard.operands import Operand
from hyper_parallel.core.shard.ops.function_rules import FunctionRule, Verdict, rules
from hyper_parallel.core.shard.ops.labels import along, broadcast
from hyper_parallel.core.shard.ops.pending import check_cast, selects

_DEVICE_TYPES = (str, int, torch.device)
_CASTS = {
    "double": torch.float64,
    "float": torch.float32,
    "half": torch.float16,
    "bfloat16": torch.bfloat16,
    "long": torch.int64,
    "int": torch.int32,
    "bool": torch.bool,
}


def _cast(dtype: torch.dtype | None, input: Operand, *, memory_format: Any = None) -> Layout:
    check_cast(input, dtype)
    return broadcast(input, selects(input))


def _to(input: Operand, *arguments: Any, **options: Any) -> Layout:
    given = [each.dtype if isinstance(each, Operand) else each for each in (*arguments, *options.values())]
    return _cast(next((each for each in given if isinstance(each, torch.dtype)), None), input)


class _OnTheMesh(FunctionRule):
    """For ops that take a device. A DTensor stays on its mesh's, and a meta tensor can't move to any."""

    def variant_for(self, args: Args, kwargs: Kwargs) -> FunctionRule:
        here = next(each for each in tensors_in((args, kwargs)) if isinstance(each, DTensor)).device
        for target in self._devices_in(args, kwargs):
            if torch.device(target).type != here.type:
                raise self.refusal(
                    f"input would leave its mesh's device for {target}", "call it on to_local()"
                )
        if kwargs.get("requires_grad"):
            raise self.refusal("requires_grad is set", "call requires_grad_() on the result")
        return self

    def _devices_in(self, args: Args, kwargs: Kwargs) -> list[Any]:
        return [kwargs["device"]] if kwargs.get("device") is not None else []


class _To(_OnTheMesh):
    def run_on_meta(self, func: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        moved = ["meta" if type(arg) in _DEVICE_TYPES else arg for arg in args]
        return super().run_on_meta(func, tuple(moved), kwargs)

    def _devices_in(self, args: Args, kwargs: Kwargs) -> list[Any]:
        named = [arg for arg in args[1:2] if type(arg) in _DEVICE_TYPES]
        return (
            named
            + [each.device for each in tensors_in((args[1:], kwargs))]
            + super()._devices_in(args, kwargs)
        )


class _Cpu(_OnTheMesh):
    def run_on_meta(self, func: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        return args[0].to("meta", **kwargs)

    def _devices_in(self, args: Args, kwargs: Kwargs) -> list[Any]:
        return ["cpu"]


def _type(input: Operand, dtype: Any = None, non_blocking: bool = False) -> Layout | Verdict:
    """With no `dtype`, the result is the type's name."""
    return Verdict(()) if dtype is None else _cast(_dtype_and_device(dtype)[0], input)


def _dtype_and_device(kind: Any) -> tuple[torch.dtype | None, str | None]:
    """Of what `Tensor.type` takes: a dtype, a class such as `torch.FloatTensor`, or that class's name."""
    if kind is None or isinstance(kind, torch.dtype):
        return kind, None
    try:
        found = operator.attrgetter(kind.removeprefix("torch."))(torch) if isinstance(kind, str) else kind
        if found.layout == torch.strided:
            return found.dtype, "cuda" if found.is_cuda else "cpu"
    except AttributeError:
        pass
    raise LayoutError(f"dtype={kind!r} is no type of dense tensor", "pass a torch.dtype", "type")


class _Type(_OnTheMesh):
    def run_on_meta(self, func: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        dtype, _ = self._target(args, kwargs)
        return args[0].to(dtype) if dtype else ()

    def _devices_in(self, args: Args, kwargs: Kwargs) -> list[Any]:
        _, device = self._target(args, kwargs)
        return [device] if device else []

    def _target(self, args: Args, kwargs: Kwargs) -> tuple[torch.dtype | None, str | None]:
        return _dtype_and_device(args[1] if args[1:] else kwargs.get("dtype"))


def _copy(input: Operand, src: Any, non_blocking: bool = False) -> Layout:
    check_cast(src, input.dtype)
    return broadcast([input.without_values(), src], selects(src))


def _fill(input: Operand, value: Any) -> Layout:
    return _copy(input, value)


def _zero(input: Operand) -> Layout:
    return input.layout


def _like(input: Operand, fill_value: float = 0, **options: Any) -> Layout:
    return broadcast([input.without_values(), fill_value])


def _new(input: Operand, *size: Any, **options: Any) -> Layout:
    sizes = options["size"] if "size" in options else size[0] if isinstance(size[0], tuple | list) else size
    return input.layout.with_splits([()] * len(sizes))


def _read(input: Operand) -> Verdict:
    along(input, range(input.ndim))
    return Verdict(())


class _Read(FunctionRule):
    def run_on_meta(self, func: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        """The result is no tensor, and a meta tensor has no values."""
        return ()


RULES = [
    *(FunctionRule(name, functools.partial(_cast, dtype), [Tensor]) for name, dtype in _CASTS.items()),
    *rules(functools.partial(_cast, None), "clone contiguous detach"),
    *(_To(name, _to) for name in ("to", "type_as")),
    _Type("type", _type, [Tensor]),
    _Cpu("cpu", functools.partial(_cast, None), [Tensor]),
    *rules(_copy, "copy_"),
    *rules(_fill, "fill_"),
    *rules(_zero, "zero_"),
    *(_OnTheMesh(name, _like) for name in ("empty_like", "zeros_like", "ones_like", "full_like")),
    *(_OnTheMesh(name, _new) for name in ("new_empty", "new_zeros", "new_ones", "new_full")),
    *(_Read(name, _read, [Tensor]) for name in ("item", "tolist", "__bool__", "__float__", "__int__")),
]
