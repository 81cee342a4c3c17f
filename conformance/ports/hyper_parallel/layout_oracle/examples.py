"""One call of an op on split tensors, as plain data, and what a rank saw of it."""

from dataclasses import dataclass, field
from typing import NamedTuple

from conformance.ports.hyper_parallel.layout_oracle.samples import Sample

# On one mesh axis: the dimension that it splits, the name of a pending reduction, or None for replicas.
Place = int | str | None
Places = tuple[Place, ...]
REDUCTIONS = ("sum", "avg", "max", "min")
LEGEND = "for each mesh axis, R is replicated, S0 split on dimension 0, and P(sum) a pending sum"


class Spread(NamedTuple):
    """How a tensor lies on a mesh. Its axes cut in `order`."""

    places: Places
    order: tuple[int, ...]

    @classmethod
    def of(cls, *places: Place) -> "Spread":
        return cls(places, tuple(range(len(places))))

    def __str__(self) -> str:
        names = [
            "R" if place is None else f"S{place}" if isinstance(place, int) else f"P({place})"
            for place in self.places
        ]
        cutting = [axis for axis in self.order if self.places.count(self.places[axis]) > 1]
        cutting = [axis for axis in cutting if isinstance(self.places[axis], int)]
        return ".".join(names) + ("" if cutting == sorted(cutting) else f" cut in the axis order {cutting}")


@dataclass(frozen=True)
class Op:
    """`forms` name its functions, such as "Tensor.add". `is_own`: the port has its sample function."""

    name: str
    forms: tuple[str, ...]
    is_own: bool = False


@dataclass(frozen=True)
class Example:
    """`required`: the op needs no communication in these layouts, so its rule may not refuse.

    A `tabled` one has a row in the table of verdicts. `then_reduced`: its outputs go through DTensor's
    collectives before they are judged.
    """

    op: str
    form: str
    sample: Sample
    mesh: tuple[int, ...]
    spreads: tuple[Spread, ...]
    required: bool
    tabled: bool = False
    with_gradients: bool = False
    seed: int = 0
    then_reduced: bool = False

    def __str__(self) -> str:
        pairs = zip(self.sample.slots, self.spreads, strict=True)
        call = self.sample.describe(
            self.form, [_Text(f"{repr(slot)[:-1]} as {spread}>") for slot, spread in pairs]
        )
        return f"{call} on a mesh of {' x '.join(map(str, self.mesh))}"


class Held(NamedTuple):
    """A DTensor as one rank holds it. The values are a flat list, which pickles far faster than a tensor.

    `traits` are those of `pieces.traits_of`.
    """

    shape: tuple[int, ...]
    spread: Spread
    dtype: str
    local_shape: tuple[int, ...]
    values: list[float]
    traits: tuple[str, ...] = ()


@dataclass(frozen=True)
class Observation:
    """A refusal, an error, or else the call's tensors under the names that `reference` gives them."""

    refusal: str | None = None
    error: str | None = None
    tensors: dict[str, Held] = field(default_factory=dict)

    @property
    def outputs(self) -> list[Held]:
        return [held for name, held in self.tensors.items() if name.startswith("output")]


def name_output(number: int) -> str:
    return f"output {number + 1}"


def name_after_call(number: int) -> str:
    return f"tensor {number + 1} after the call"


def name_gradient(number: int) -> str:
    return f"the gradient of tensor {number + 1}"


class _Text(str):
    __repr__ = str.__str__
