"""What the oracle knows of each op: its calls, and the layouts in which it needs no communication."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from hypothesis import strategies as st

from conformance.checks.layout_oracle.examples import Places, Values

# Most mesh sizes leave some of these uneven, and some ranks with nothing.
_SIZES = st.sampled_from([1, 2, 3, 4, 5, 7, 0])
_NUMBERS = st.sampled_from([2, -1.5, 1, 0.75])


@dataclass(frozen=True)
class Slot:
    """A tensor argument yet to be laid out. Dimensions with one label are split together; "-" has none."""

    shape: tuple[int, ...]
    labels: str
    values: Values = "signed"
    limit: int = 0


@dataclass(frozen=True)
class Call:
    """`linear_in`: the sets of tensors, by number, that may hold a pending sum on one axis together."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    linear_in: tuple[tuple[int, ...], ...] = ()

    @property
    def slots(self) -> list[Slot]:
        return [arg for arg in self.args if isinstance(arg, Slot)]

    def sound_choices(self) -> list[Places]:
        """The uses of one mesh axis that a rule must accept, each with a place for every tensor."""
        slots = self.slots
        labels = sorted({label for slot in slots for label in slot.labels} - {"-"})
        return [
            (None,) * len(slots),
            *(tuple(s.labels.index(label) if label in s.labels else None for s in slots) for label in labels),
            *(tuple("sum" if n in group else None for n in range(len(slots))) for group in self.linear_in),
        ]


@dataclass(frozen=True)
class Signature:
    """`tabled` calls, by caption, always run, the first on two axes too. `draws` more come from `calls`."""

    tabled: dict[str, Call]
    calls: st.SearchStrategy[Call]
    draws: int


def _shapes(least: int = 0, most: int = 3) -> st.SearchStrategy[tuple[int, ...]]:
    return st.lists(_SIZES, min_size=least, max_size=most).map(tuple)


def _slot(shape: tuple[int, ...], values: Values = "signed") -> Slot:
    return Slot(shape, "abc"[: len(shape)], values)


def _unary(values: Values = "signed", linear: bool = False, **options: Any) -> Signature:
    def call(shape: tuple[int, ...], kwargs: dict[str, Any]) -> Call:
        return Call((_slot(shape, values),), kwargs, ((0,),) if linear else ())

    calls = st.builds(call, _shapes(), st.sampled_from([{}, options]))
    return Signature({"(x)": call((5, 3), {})}, calls, draws=4)


@st.composite
def _broadcast_from(draw: st.DrawFn, whole: Slot) -> Slot:
    kept = list(zip(whole.shape, whole.labels, strict=True))[draw(st.integers(0, len(whole.shape))) :]
    dims = [(1, "-") if draw(st.booleans()) else dim for dim in kept]
    return Slot(tuple(size for size, _ in dims), "".join(label for _, label in dims))


def _binary(
    linear_in: tuple[tuple[int, ...], ...] = (),
    first: Values = "signed",
    takes_numbers: bool = True,
    **options: Any,
) -> Signature:
    def call(left: Slot, right: Any, kwargs: dict[str, Any]) -> Call:
        count = 1 + isinstance(right, Slot)
        groups = tuple(group for group in linear_in if max(group) < count and "rounding_mode" not in kwargs)
        return Call((replace(left, values=first), right), kwargs, groups)

    @st.composite
    def calls(draw: st.DrawFn) -> Call:
        whole = _slot(draw(_shapes()))
        tensors = st.just(whole) | _broadcast_from(whole)
        right = draw(tensors | _NUMBERS if takes_numbers else tensors)
        return call(draw(tensors), right, draw(st.sampled_from([{}, options])))

    matrix = _slot((5, 3))
    tabled = {"(x, y)": call(matrix, matrix, {}), "(x, row)": call(matrix, Slot((1, 3), "-b"), {})}
    if takes_numbers:
        tabled["(x, 2)"] = call(matrix, 2, {})
    for name, value in options.items():
        tabled[f"(x, y, {name}={value!r})"] = call(matrix, matrix, {name: value})
    return Signature(tabled, calls(), draws=16)


def _linear() -> Signature:
    def call(batch: tuple[int, ...], inner: int, outer: int, has_bias: bool) -> Call:
        features = Slot((*batch, inner), "ab"[: len(batch)] + "i")
        bias = (Slot((outer,), "o"),) if has_bias else ()
        return Call((features, Slot((outer, inner), "oi"), *bias), linear_in=((0,), (1,)))

    tabled = {"(x, weight, bias)": call((2,), 5, 3, True), "(x, weight)": call((2,), 5, 3, False)}
    return Signature(tabled, st.builds(call, _shapes(most=2), _SIZES, _SIZES, st.booleans()), draws=40)


def _sum() -> Signature:
    def call(shape: tuple[int, ...], **kwargs: Any) -> Call:
        return Call((_slot(shape),), kwargs, ((0,),))

    @st.composite
    def calls(draw: st.DrawFn) -> Call:
        shape = draw(_shapes())
        count = max(len(shape), 1)
        one = st.integers(-count, count - 1)
        dim = draw(st.none() | one | st.lists(one, unique_by=lambda dim: dim % count))
        return call(shape, dim=dim, keepdim=draw(st.booleans()))

    tabled = {
        "(x)": call((5, 3)),
        "(x, dim=0)": call((5, 3), dim=0),
        "(x, dim=-1, keepdim=True)": call((5, 3), dim=-1, keepdim=True),
    }
    return Signature(tabled, calls(), draws=40)


def _scatter() -> Signature:
    def call(shape: tuple[int, ...], index_shape: tuple[int, ...], dim: int) -> Call:
        # Whether a shorter index lines up depends on the mesh, so there a rule may go either way.
        labels = "".join(
            "abc"[n] if n != dim % len(shape) and shape[n] == index_shape[n] else "-"
            for n in range(len(shape))
        )
        return Call((Slot(shape, labels), dim, Slot(index_shape, labels, "index", shape[dim]), 9.0))

    @st.composite
    def calls(draw: st.DrawFn) -> Call:
        shape = list(draw(_shapes(least=1)))
        dim = draw(st.integers(-len(shape), len(shape) - 1))
        shape[dim] += 1
        index_shape = [draw(st.just(size) | st.integers(0, size)) for size in shape]
        index_shape[dim] = draw(_SIZES)
        return call(tuple(shape), tuple(index_shape), dim)

    # Long lines with few writes, so that a lost write shows.
    tabled = {
        "(x, 1, index, 9.0)": call((5, 7), (5, 2), 1),
        "(x, 0, narrower index, 9.0)": call((7, 13), (2, 3), 0),
    }
    return Signature(tabled, calls(), draws=40)


def _each(names: str, signature: Callable[[], Signature]) -> dict[str, Signature]:
    return {name: signature() for name in names.split()}


def signatures() -> dict[str, Signature]:
    return {
        "scatter_": _scatter(),
        "linear": _linear(),
        "sum": _sum(),
        **_each("abs cos exp relu sigmoid silu sin square tanh", _unary),
        **_each("log rsqrt sqrt", lambda: _unary("positive")),
        "gelu": _unary(approximate="tanh"),
        "neg": _unary(linear=True),
        **_each("add sub", lambda: _binary(((0, 1),), alpha=3)),
        "mul": _binary(((0,), (1,))),
        "div": _binary(((0,),), rounding_mode="floor"),
        "pow": _binary(first="positive"),
        **_each("maximum minimum", lambda: _binary(takes_numbers=False)),
    }
