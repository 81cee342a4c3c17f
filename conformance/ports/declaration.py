"""What a port says of itself. Its default meshes and checks follow from that. Free of torch."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from conformance.checks import CHECKS
from conformance.plan.meshes import AXES, OPTIONS

Declared = TypeVar("Declared")
Axes = Collection[str] | Mapping[str, Collection[str]]

OFFERS = (
    UNCACHED_GENERATION := "uncached_generation",
    SINGLE_ROW_GENERATION := "single_row_generation",
    BEAM_SEARCH := "beam_search",
    SAMPLING_FILTERS := "sampling_filters",
    TRAINER_LOSS := "trainer_loss",
    EITHER_SEEDING := "either_seeding",
    PIXEL_GRADIENTS := "pixel_gradients",
    SHARED_TOWER := "shared_tower",
)
# The layout check judges rules, which few ports have.
_USUAL_CHECKS = tuple(check for check in CHECKS if check != "layout")


@dataclass(frozen=True)
class Declaration:
    """`axes` is by patterns for the family's name, of which the first that matches counts."""

    axes: tuple[tuple[str, frozenset[str]], ...] = ()
    checks: frozenset[str] = frozenset(_USUAL_CHECKS)
    offers: frozenset[str] = frozenset()
    leaves_alone: frozenset[str] = frozenset()

    @classmethod
    def of(
        cls,
        axes: Axes | None = None,
        checks: Collection[str] | None = None,
        offers: Collection[str] = (),
        leaves_alone: Collection[str] = (),
    ) -> "Declaration":
        by_family = {} if axes is None else axes if isinstance(axes, Mapping) else {"*": axes}
        return cls(
            tuple((pattern, _known("axes", own, AXES + OPTIONS)) for pattern, own in by_family.items()),
            _known("checks", _USUAL_CHECKS if checks is None else checks, CHECKS),
            _known("offers", offers, OFFERS),
            _known("leaves_alone", leaves_alone, AXES),
        )

    def axes_for(self, family: str) -> frozenset[str] | None:
        """None where the port declares none."""
        return next((axes for pattern, axes in self.axes if fnmatchcase(family, pattern)), None)


def declare(
    *,
    axes: Axes | None = None,
    checks: Collection[str] | None = None,
    offers: Collection[str] = (),
    leaves_alone: Collection[str] = (),
) -> Callable[[Declared], Declared]:
    """Gives a port that is a function the attributes that a `Port` class would have."""

    def mark(function: Any) -> Any:
        function.axes, function.checks, function.offers = axes, checks, offers
        function.leaves_alone = leaves_alone
        return function

    return mark


def _known(what: str, names: Collection[str], choices: Collection[str]) -> frozenset[str]:
    if (
        isinstance(names, str)
        or not isinstance(names, Collection)
        or not all(each in choices for each in names)
    ):
        raise ValueError(f"the port declares {what}={names!r}, which is no list of {', '.join(choices)}")
    return frozenset(names)
