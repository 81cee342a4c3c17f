"""The rules for ops that work element by element, with broadcasting."""

import enum
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from hyper_parallel.core.layout import Layout
from hyper_parallel.core.shard.dtensors import layout_of
from hyper_parallel.core.shard.ops.parallel_ops import (
    Args,
    DistributedOp,
    Inferred,
    Kwargs,
    Preprocessed,
    describe_split,
)

__all__ = ["ElementwiseDistributedOp", "Linearity"]


class Linearity(enum.Enum):
    """Which operands may hold a pending sum on one axis."""

    NONE = enum.auto()
    ALL_TOGETHER = enum.auto()  # a + b
    ANY_ONE = enum.auto()  # a * b
    FIRST = enum.auto()  # a / b


class ElementwiseDistributedOp(DistributedOp):
    """Operands must be split alike, apart from unsplit dimensions of size 1.

    `cache_values`: `[operands, rounds]`. An operand is None for a number, and else its layout with, for each
    dimension, whether its size is 1. `rounds` says that a rounding mode makes the op nonlinear.
    """

    def __init__(
        self,
        op_name: str,
        operands: Sequence[str] = ("input",),
        options: Sequence[str] = (),
        linearity: Linearity = Linearity.NONE,
    ) -> None:
        super().__init__(op_name)
        self.operands, self.options, self.linearity = tuple(operands), tuple(options), linearity
        self.sound_for = () if linearity is Linearity.NONE else ("sum",)

    def preprocess(self, args: Args, kwargs: Kwargs) -> Preprocessed:
        # torch still reads add(a, 2, b) as add(a, b, alpha=2).
        if len(args) > len(self.operands):
            raise self.refusal(f"got {len(args)} positional arguments", "pass options by keyword")
        call = self.bind(args, kwargs, self.operands, self.options)
        operands = [
            (layout_of(value), [size == 1 for size in value.shape]) if isinstance(value, Tensor) else None
            for value in map(call.get, self.operands)
        ]
        return *self.localize(args, kwargs), [operands, call.get("rounding_mode") is not None]

    def infer_layout(self, cache_values: Sequence[Any]) -> Inferred:
        operands, rounds = cache_values
        tensors = {name: operand for name, operand in zip(self.operands, operands, strict=True) if operand}
        if not tensors:
            raise self.refusal("no operand is a tensor")
        checked = self.check_inputs({name: layout for name, (layout, _) in tensors.items()})
        ndim = max(layout.ndim for layout in checked)
        splits = [self._split_of(dim, tensors) for dim in range(-ndim, 0)]
        summed = self._pending_axes(dict(zip(tensors, checked, strict=True)), rounds)
        return (self.output_layout(checked[0], splits, summed),), None

    def _split_of(self, dim: int, tensors: dict[str, tuple[Layout, list[bool]]]) -> tuple[str, ...]:
        """The output's split on `dim`, which counts from the end."""
        present = {
            name: (layout.splits[dim], is_one[dim])
            for name, (layout, is_one) in tensors.items()
            if layout.ndim >= -dim
        }
        # An unsplit 1 stretches to any shard, an empty one included.
        binding = [(name, axes, is_one) for name, (axes, is_one) in present.items() if axes or not is_one]
        is_stretched = not all(is_one for _, _, is_one in binding)
        for name, axes, is_one in binding:
            if is_one and is_stretched:
                raise self.refusal(
                    f"dimension {dim} of {name} is broadcast, but {describe_split(axes)}",
                    "gather that dimension first",
                )
            first_name, first_axes, _ = binding[0]
            if axes != first_axes:
                raise self.refusal(
                    f"dimension {dim} is {describe_split(first_axes)} in {first_name}, "
                    f"but {describe_split(axes)} in {name}",
                    "redistribute one of them to match",
                )
        return binding[0][1] if binding else ()

    def _pending_axes(self, layouts: dict[str, Layout], rounds: bool) -> list[str]:
        axes = list(dict.fromkeys(axis for layout in layouts.values() for axis in layout.pending))
        for axis in axes:
            holders = [name for name, layout in layouts.items() if axis in layout.pending]
            if objection := "a rounding mode is set" if rounds else self._objection_to(holders):
                raise self.pending_refusal(holders[-1], layouts[holders[-1]], axis, but=objection)
        return axes

    def _objection_to(self, holders: list[str]) -> str | None:
        others = [name for name in self.operands if name not in holders]
        if self.linearity is Linearity.ALL_TOGETHER and others:
            return f"{others[0]} is not, and would count once for each rank"
        if self.linearity is Linearity.ANY_ONE and len(holders) > 1:
            return f"so is {holders[0]}"
        if self.linearity is Linearity.FIRST and holders != [self.operands[0]]:
            return f"the op is linear only in {self.operands[0]}"
        return None


def elementwise_rules() -> list[ElementwiseDistributedOp]:
    rule, pair = ElementwiseDistributedOp, ("input", "other")
    nonlinear = ("abs", "cos", "exp", "log", "rsqrt", "sigmoid", "sin", "sqrt", "square", "tanh")
    return [
        *(rule(name) for name in nonlinear),
        *(rule(name, options=["inplace"]) for name in ("relu", "silu")),
        rule("gelu", options=["approximate"]),
        rule("neg", linearity=Linearity.ALL_TOGETHER),
        *(rule(name, pair, ["alpha"], Linearity.ALL_TOGETHER) for name in ("add", "sub")),
        rule("mul", pair, linearity=Linearity.ANY_ONE),
        rule("div", pair, ["rounding_mode"], Linearity.FIRST),
        rule("pow", ("input", "exponent")),
        *(rule(name, pair) for name in ("maximum", "minimum")),
    ]
