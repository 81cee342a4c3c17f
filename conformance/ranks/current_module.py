"""Which part of its work a rank is in, for the journal and for crashes. Whoever runs that work says."""

from collections.abc import Callable
from typing import NamedTuple


class Place(NamedTuple):
    """`order` grows along the work. An empty name is no place."""

    name: str = ""
    order: int = 0
    backward: bool = False

    def __str__(self) -> str:
        return f" in {'the backward pass of ' * self.backward}{self.name}" if self.name else ""


_source: list[Callable[[], Place]] = [Place]


def current() -> Place:
    return _source[0]()


def take_from(source: Callable[[], Place]) -> None:
    _source[0] = source
