"""How an op's calls are described to the oracle. Plain data, free of torch."""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar, get_args

Option = TypeVar("Option")
Values = Literal[
    "signed",
    "positive",
    "coarse",
    "special",
    "lone nan",
    "float32",
    "integer",
    "bool",
    "index",
    "distinct",
    "cancelling",
    "cancelling float32",
    "cancelling integer",
]

# Most mesh sizes leave some of these uneven, and some ranks with nothing. The first is the simplest.
_SIZES = (1, 2, 3, 4, 5, 7, 0)
_FIXED_SIZES = (5, 3, 2, 7)


@dataclass(frozen=True, repr=False)
class Slot:
    """A tensor argument yet to be laid out, with a label for each dimension. An index lies below `limit`.

    A rule must accept a split of all dimensions that share a lower-case label.
    """

    shape: tuple[int, ...]
    labels: str
    values: Values = "signed"
    limit: int = 0

    def __post_init__(self) -> None:
        if len(self.labels) != len(self.shape):
            raise ValueError(f"labels={self.labels!r} must have a letter for each of shape={self.shape}")
        if self.values not in get_args(Values):
            raise ValueError(f"values={self.values!r} is not one of {get_args(Values)}")

    def __repr__(self) -> str:
        kind = "" if self.values == "signed" else f" {self.values}"
        return f"<{'x'.join(map(str, self.shape)) or 'scalar'}{kind}>"


class Sample:
    """The arguments of one call, with a `Slot` for each tensor. Tensors are numbered in order, from 0."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.args, self.kwargs = args, kwargs
        self.slots = list(_slots_in((args, kwargs)))
        self.passages: tuple[tuple[str, tuple[int, ...]], ...] = ()
        self.owner: str | None = None
        self.has_gradients = self.has_values = True
        self.autocast: Any = None

    def lets_through(self, reductions: str, *groups: Sequence[int]) -> "Sample":
        """The rule must accept each of `reductions`, such as "sum avg", pending in all tensors of a group."""
        added = [(reduction, tuple(group)) for reduction in reductions.split() for group in groups]
        return self._with(passages=(*self.passages, *added))

    def only_for(self, owner: str) -> "Sample":
        """For an op whose function in `torch` and whose method of `Tensor` take other arguments."""
        return self._with(owner=owner)

    def without_gradients(self) -> "Sample":
        """For a call that torch can't differentiate."""
        return self._with(has_gradients=False)

    def without_values(self) -> "Sample":
        """For a call that leaves its outputs' values undefined."""
        return self._with(has_values=False)

    def under_autocast(self, dtype: Any) -> "Sample":
        return self._with(autocast=dtype)

    def arguments_with(self, tensors: Iterable[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return _filled((self.args, self.kwargs), iter(tensors))

    def describe(self, op: str, tensors: Iterable[Any]) -> str:
        args, kwargs = self.arguments_with(tensors)
        listed = ", ".join([*map(repr, args), *(f"{name}={each!r}" for name, each in kwargs.items())])
        return f"{op}({listed})" + (f" under autocast to {self.autocast}" if self.autocast else "")

    def _with(self, **changes: Any) -> "Sample":
        changed = copy.copy(self)
        vars(changed).update(changes)
        return changed


class Draw:
    """The choices of a sample function. Hypothesis draws and shrinks `tape`, and each choice reads a byte.

    With no tape it makes the fixed choices of the verdict table: first options, matrices and uneven sizes.
    """

    def __init__(self, ranks: int, tape: bytes | None = None) -> None:
        self.ranks = ranks
        self._tape = None if tape is None else itertools.cycle(tape)
        self._sizes = {"1": 1}

    def choice(self, options: Sequence[Option]) -> Option:
        return options[0 if self._tape is None else next(self._tape) * len(options) // 256]

    def size(self, label: str, least: int = 0) -> int:
        """The same for a label in either case, once it is chosen."""
        if label.lower() not in self._sizes:
            fixed = _FIXED_SIZES[(len(self._sizes) - 1) % len(_FIXED_SIZES)]
            self._sizes[label.lower()] = max(least, fixed if self._tape is None else self.choice(_SIZES))
        return self._sizes[label.lower()]

    def fix(self, **sizes: int) -> None:
        self._sizes.update(sizes)

    def labels(self, least: int = 0, most: int = 3) -> str:
        """For a tensor with any number of dimensions."""
        count = min(max(least, 2), most) if self._tape is None else self.choice(range(least, most + 1))
        return "abcd"[:count]

    def tensor(self, labels: str, values: Values = "signed", limit: int = 0) -> Slot:
        """An upper-case label is a dimension that the op may need whole, and "1" one that is broadcast."""
        return Slot(tuple(map(self.size, labels)), labels, values, limit)


SampleFunction = Callable[[Draw], Iterable[Sample]]


def _slots_in(value: Any) -> Iterator[Slot]:
    if isinstance(value, Slot):
        yield value
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _slots_in(item)


def _filled(value: Any, tensors: Iterator[Any]) -> Any:
    if isinstance(value, Slot):
        return next(tensors)
    if isinstance(value, dict):
        return {name: _filled(item, tensors) for name, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(_filled(item, tensors) for item in value)
    return value
