"""Samples for elementwise ops, casts and tensors made in another's image."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from conformance.ports.hyper_parallel.layout_oracle.catalogue.common import (
    ANY,
    LINEAR,
    MONOTONE,
    Samples,
    a_number,
    broadcast_from,
)
from conformance.ports.hyper_parallel.layout_oracle.samples import Draw, Sample, SampleFunction, Values

Groups = Sequence[Sequence[int]]


def _unary(draw: Draw, values: Values = "signed", passes: str = "", **options: Any) -> Samples:
    x = draw.tensor(draw.labels(), values)
    yield Sample(x).lets_through(passes, [0])
    for name, value in options.items():
        yield Sample(x, **{name: value}).lets_through(passes, [0])


def _binary(
    draw: Draw,
    values: tuple[Values, Values] = ("signed", "signed"),
    passes: str = LINEAR,
    groups: Groups = (),
    numbers: bool = True,
    stretches: bool = False,
    **options: Any,
) -> Samples:
    """`stretches`: the first operand may be broadcast too, as it can't be in place."""
    labels = draw.labels()
    x = draw.tensor(labels, values[0])
    first = draw.tensor(broadcast_from(draw, labels), values[0]) if stretches else x
    yield Sample(first, draw.tensor(broadcast_from(draw, labels), values[1]), **options).lets_through(
        passes, *groups
    )
    if stretches and labels:
        yield Sample(x, draw.tensor("1" + labels[1:], values[1])).lets_through(passes, *groups)
    if numbers:
        number = 1 if values[0] == "coarse" else 2 if values[0] == "integer" else a_number(draw)
        yield Sample(x, number).lets_through(passes, *(group for group in groups if list(group) == [0]))


def _nan_to_num(draw: Draw) -> Samples:
    # The largest float, which infinities become by default, would hide any other error.
    yield Sample(draw.tensor(draw.labels(), "special"), 0.0, 9.0, -9.0)


def _rounded_division(draw: Draw) -> Samples:
    return (sample.without_gradients() for sample in _binary(draw))


def _rounding(draw: Draw, *args: Any, values: Values = "cancelling integer") -> Sample:
    """A call that casts its first tensor, and so would round the parts of a pending sum."""
    return Sample(draw.tensor(draw.labels(), values), *args).without_gradients()


def _div(draw: Draw, stretches: bool = False) -> Samples:
    yield from _binary(draw, groups=[[0]], stretches=stretches)
    yield Sample(draw.tensor("ab"), draw.tensor("b"), rounding_mode=draw.choice(["floor", "trunc"]))
    if stretches:
        yield _rounding(draw, 2)


def _add(draw: Draw, stretches: bool = False) -> Samples:
    yield from _binary(draw, groups=[[0, 1]], stretches=stretches)
    yield Sample(draw.tensor("ab"), draw.tensor("b"), alpha=-3).lets_through(LINEAR, [0, 1])
    # In place, the sum is narrowed. Otherwise the integers are cast.
    wider = draw.tensor("ab", "cancelling integer" if stretches else "cancelling")
    yield Sample(draw.tensor("ab", "float32"), wider).without_gradients()


def _reflected(draw: Draw, number: float, passes: str = "") -> Samples:
    yield Sample(draw.tensor(draw.labels()), number).lets_through(passes, [0])


def _ternary(draw: Draw, groups: Groups, **options: Any) -> Samples:
    labels = draw.labels(most=2)
    others = [draw.tensor(broadcast_from(draw, labels)) for _ in range(2)]
    yield Sample(draw.tensor(labels), *others, **options).lets_through(LINEAR, *groups)


def _clamp(draw: Draw, bounds: int) -> Samples:
    x = draw.tensor(labels := draw.labels())
    yield Sample(x, *(-1, 1.25)[:bounds]).lets_through(MONOTONE, [0])
    yield Sample(x, draw.tensor(broadcast_from(draw, labels))).lets_through(MONOTONE, [0])


def _where(draw: Draw) -> Samples:
    labels = draw.labels()
    mask = draw.tensor(broadcast_from(draw, labels), "bool")
    x, y = draw.tensor(labels), draw.tensor(broadcast_from(draw, labels))
    yield Sample(mask, x, y).lets_through(ANY, [1, 2]).only_for("torch")
    yield Sample(mask, x, 0.0).lets_through(ANY, [1]).only_for("torch")
    yield Sample(mask, 2.0, x).only_for("torch")
    yield Sample(x, mask, y).lets_through(ANY, [0, 2]).only_for("Tensor")


def _masked_fill(draw: Draw) -> Samples:
    x = draw.tensor(labels := draw.labels())
    mask = draw.tensor(broadcast_from(draw, labels), "bool")
    yield Sample(x, mask, a_number(draw)).lets_through("avg max min", [0])
    yield Sample(x, mask, 0).lets_through(ANY, [0])
    yield Sample(x, mask, draw.tensor("")).lets_through(ANY, [0, 2])


def _dropout(draw: Draw) -> Samples:
    yield Sample(draw.tensor(draw.labels()), 0.5, training=False).lets_through(ANY, [0])
    yield Sample(draw.tensor(draw.labels()), 0.0).lets_through(ANY, [0])


def _to(draw: Draw) -> Samples:
    labels = draw.labels()
    yield Sample(draw.tensor(labels, "float32"), torch.float64).lets_through(ANY, [0])
    yield Sample(draw.tensor(labels), dtype=draw.choice([torch.bfloat16, torch.int64, torch.float32]))
    yield Sample(draw.tensor(labels), "cpu", copy=draw.choice([False, True])).lets_through(ANY, [0])
    yield _rounding(draw, draw.choice([torch.float32, torch.float64])).lets_through(MONOTONE, [0])


def _type(draw: Draw) -> Samples:
    labels = draw.labels()
    wider = draw.choice([torch.float64, "torch.DoubleTensor"])
    yield Sample(draw.tensor(labels, "float32"), wider).lets_through(ANY, [0])
    yield Sample(draw.tensor(labels), dtype=draw.choice([torch.bfloat16, "torch.LongTensor"]))
    yield _rounding(draw, torch.float32)


def _type_as(draw: Draw) -> Samples:
    yield Sample(draw.tensor(draw.labels(), "float32"), draw.tensor("z")).lets_through(ANY, [0], [1])
    yield Sample(draw.tensor(draw.labels()), draw.tensor("z", "integer"))


def _with_number(draw: Draw, passes: str = "") -> Samples:
    yield Sample(draw.tensor(draw.labels()), a_number(draw)).lets_through(passes, [0])


def _new(draw: Draw, fill: tuple[float, ...] = ()) -> Samples:
    yield Sample(draw.tensor(draw.labels()), draw.tensor(draw.labels()).shape, *fill).lets_through(ANY, [0])


def _undefined(draw: Draw, function: SampleFunction) -> Samples:
    return (sample.without_values() for sample in function(draw))


def _read(draw: Draw, labels: str) -> Samples:
    yield Sample(draw.tensor(labels, "coarse"))


def _pair(name: str, function: Any, **options: Any) -> dict[str, SampleFunction]:
    """An op and its form in place."""
    names = name.split()
    return {
        name: partial(function, stretches=True, **options),
        " ".join(f"{each}_" for each in names): partial(function, **options),
    }


def _also_in_place(names: str) -> str:
    return " ".join(f"{name} {name}_" for name in names.split())


_BITS: tuple[Values, Values] = ("integer", "integer")

SAMPLES: dict[str, SampleFunction] = {
    _also_in_place("abs cos sin tan square reciprocal sign round"): _unary,
    "isnan isinf isfinite": partial(_unary, values="special"),
    _also_in_place("nan_to_num"): _nan_to_num,
    "mish softplus logsigmoid": _unary,
    _also_in_place("log log1p log2 sqrt rsqrt"): partial(_unary, values="positive"),
    _also_in_place("exp expm1 erf sigmoid tanh relu floor ceil"): partial(_unary, passes=MONOTONE),
    _also_in_place("neg") + " positive": partial(_unary, passes=LINEAR),
    _also_in_place("logical_not bitwise_not") + " __invert__": partial(_unary, values="bool"),
    "gelu": partial(_unary, approximate="tanh"),
    "silu elu leaky_relu": partial(_unary, inplace=True),
    **_pair("add sub", _add),
    "rsub": partial(_binary, groups=[[0, 1]], stretches=True),
    "mul": partial(_binary, groups=[[0], [1]], stretches=True),
    "mul_": partial(_binary, groups=[[0]]),
    **_pair("div", _div),
    **_pair("true_divide remainder", _binary),
    **_pair("pow", _binary, values=("positive", "signed")),
    "__pow__ __ipow__": partial(_binary, values=("positive", "signed")),
    "floor_divide floor_divide_ __floordiv__": _rounded_division,
    **_pair("atan2", _binary, numbers=False),
    **_pair("eq ne lt le gt ge", _binary, values=("coarse", "coarse")),
    "__eq__": partial(_binary, values=("coarse", "coarse")),
    **_pair("logical_and logical_or logical_xor", _binary, values=("bool", "bool"), numbers=False),
    **_pair("bitwise_and bitwise_or bitwise_xor", _binary, values=_BITS),
    "__and__ __or__ __xor__ __iand__ __ior__ __ixor__": partial(_binary, values=_BITS),
    "__rsub__": partial(_reflected, number=2, passes="avg"),
    "__rpow__ __rdiv__": partial(_reflected, number=2),
    "__rmod__ __rfloordiv__": lambda draw: (each.without_gradients() for each in _reflected(draw, 2.5)),
    "maximum": partial(_binary, passes="max", groups=[[0], [0, 1]], numbers=False, stretches=True),
    "minimum": partial(_binary, passes="min", groups=[[1], [0, 1]], numbers=False, stretches=True),
    _also_in_place("clamp clip"): partial(_clamp, bounds=2),
    _also_in_place("clamp_min clamp_max"): partial(_clamp, bounds=1),
    _also_in_place("lerp"): partial(_ternary, groups=[[0, 1]]),
    _also_in_place("addcmul"): partial(_ternary, groups=[[0, 1], [0, 2]], value=-2),
    _also_in_place("addcdiv"): partial(_ternary, groups=[[0, 1]], value=-2),
    "where": _where,
    _also_in_place("masked_fill"): _masked_fill,
    "dropout": _dropout,
    "double": partial(_unary, values="float32", passes=ANY),
    "float half bfloat16 long int": _unary,
    "bool": partial(_unary, values="coarse"),
    "clone contiguous detach zero_ zeros_like ones_like": partial(_unary, passes=ANY),
    "to": _to,
    "type_as": _type_as,
    "type": _type,
    "cpu": partial(_unary, passes=ANY),
    "empty_like": partial(_undefined, function=partial(_unary, passes=ANY)),
    "new_empty": partial(_undefined, function=_new),
    "copy_": partial(_binary, passes=ANY, groups=[[0, 1]], numbers=False),
    "fill_": _with_number,
    "full_like": partial(_with_number, passes=ANY),
    "new_zeros new_ones": _new,
    "new_full": partial(_new, fill=(3.0,)),
    "item __bool__ __float__ __int__": partial(_read, labels="1"),
    "tolist": partial(_read, labels="AB"),
}
