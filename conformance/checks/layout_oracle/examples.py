"""One call of an op on split tensors, as plain data, and what a rank saw of it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

# On one mesh axis: the dimension that it splits, the name of a pending reduction, or None for replicas.
Place = int | str | None
Places = tuple[Place, ...]
Values = Literal["signed", "positive", "index"]


@dataclass(frozen=True)
class Operand:
    """A tensor argument. An index lies below `limit`."""

    shape: tuple[int, ...]
    places: Places
    values: Values = "signed"
    limit: int = 0

    def __repr__(self) -> str:
        return f"<{'x'.join(map(str, self.shape)) or 'scalar'} as {name_places(self.places)}>"


@dataclass(frozen=True)
class Example:
    """`required`: the op needs no communication in these layouts, so its rule may not refuse."""

    op: str
    mesh: tuple[int, ...]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    required: bool
    with_gradients: bool = True
    seed: int = 0

    @property
    def operands(self) -> list[Operand]:
        return [arg for arg in self.args if isinstance(arg, Operand)]

    @property
    def function(self) -> Any:
        owners = (torch, torch.nn.functional, Tensor)
        return next(getattr(owner, self.op) for owner in owners if hasattr(owner, self.op))

    def args_with(self, tensors: Sequence[Tensor]) -> list[Any]:
        remaining = iter(tensors)
        return [next(remaining) if isinstance(arg, Operand) else arg for arg in self.args]

    def __str__(self) -> str:
        arguments = [*map(repr, self.args), *(f"{name}={value!r}" for name, value in self.kwargs.items())]
        return f"{self.op}({', '.join(arguments)}) on a mesh of {' x '.join(map(str, self.mesh))}"


@dataclass(frozen=True)
class Held:
    """A DTensor as one rank holds it. The values are a list, which pickles far faster than a tensor."""

    shape: tuple[int, ...]
    places: Places
    dtype: torch.dtype
    local_shape: tuple[int, ...]
    values: list[Any]

    def local(self) -> Tensor:
        return torch.tensor(self.values, dtype=self.dtype).reshape(self.local_shape)


@dataclass(frozen=True)
class Observation:
    """A refusal, an error, or else the call's tensors under the names of `reference.unsplit_results`."""

    refusal: str | None = None
    error: str | None = None
    tensors: dict[str, Held] = field(default_factory=dict)


OUTPUT = "the output"


def name_after_call(number: int) -> str:
    return f"tensor {number + 1} after the call"


def name_gradient(number: int) -> str:
    return f"the gradient of tensor {number + 1}"


def name_places(places: Places) -> str:
    """R for replicas, S0 for shards of dimension 0, P(sum) for a pending sum; one for each mesh axis."""
    return ".".join(
        "R" if place is None else f"S{place}" if isinstance(place, int) else f"P({place})" for place in places
    )
