"""Casts, copies, tensors made in another's image, and reading values out."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hyper_parallel.core.layout import Layout
from hyper_parallel.core.shard.arguments import Args, Kwargs
from hyper_parallel.core.shard.operands import Operand
from hyper_parallel.core.shard.ops.function_rules import FunctionRule, Verdict, rules
from hyper_parallel.core.shard.ops.labels import along, broadcast
from hyper_parallel.core.shard.ops.pending import selects, widens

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
    return broadcast(input, selects(input) if widens(input.dtype, dtype) else [])


def _to(input: Operand, *arguments: Any, **options: Any) -> Layout:
    given = [each.dtype if isinstance(each, Operand) else each for each in (*arguments, *options.values())]
    return _cast(next((each for each in given if isinstance(each, torch.dtype)), None), input)


class _To(FunctionRule):
    def run_on_meta(self, func: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        """A meta tensor can't move to a device, and a DTensor stays on its mesh's."""
        moved = ["meta" if type(arg) in (str, int, torch.device) else arg for arg in args]
        return super().run_on_meta(func, tuple(moved), kwargs)

    def variant_for(self, args: Args, kwargs: Kwargs) -> FunctionRule:
        for target in (*args[1:2], *(kwargs[name] for name in ("device", "other") if name in kwargs)):
            device = target.device if isinstance(target, Tensor) else target
            if type(device) in (str, int, torch.device) and torch.device(device).type != args[0].device.type:
                raise self.refusal(f"input would leave its mesh's device for {device}", "move to_local()")
        return self


def _copy(input: Operand, src: Any, non_blocking: bool = False) -> Layout:
    exact = not isinstance(src, Operand) or widens(src.dtype, input.dtype)
    return broadcast([input.without_values(), src], selects(src) if exact else [])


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
    *rules(_copy, "copy_"),
    *rules(_fill, "fill_"),
    *rules(_zero, "zero_"),
    *rules(_like, "zeros_like ones_like full_like"),
    *rules(_new, "new_zeros new_ones new_full"),
    *(_Read(name, _read, [Tensor]) for name in ("item", "tolist", "__bool__", "__float__", "__int__")),
]
