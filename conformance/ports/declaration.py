"""What a port says of itself. Its default meshes and checks follow from that. Free of torch."""

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from conformance.checks import CHECKS
from conformance.families import features
from conformance.plan.meshes import AXES, OPTIONS

Declared = TypeVar("Declared")
Axes = Collection[str] | Mapping[str, Collection[str]]

OFFERS = (
    features.UNCACHED_GENERATION,
    features.SINGLE_ROW_GENERATION,
    features.BEAM_SEARCH,
    features.SAMPLING_FILTERS,
    features.TRAINER_LOSS,
    EITHER_SEEDING := "either_seeding",
    PIXEL_GRADIENTS := "pixel_gradients",
    SHARED_TOWER := "shared_tower",
)
# What logits may be split along, and which of their dimensions that is.
LOGITS_DIMS = {"sequence": 1, "vocabulary": 2}
# The layout check judges rules, which few ports have.
_USUAL_CHECKS = tuple(check for check in CHECKS if check != "layout")


@dataclass(frozen=True)
class Declaration:
    """`axes` is by patterns for the family's name, of which the first that matches counts.

    `declines` has features, and names of conditions.
    """

    axes: tuple[tuple[str, frozenset[str]], ...] = ()
    checks: frozenset[str] = frozenset(_USUAL_CHECKS)
    offers: frozenset[str] = frozenset()
    leaves_alone: frozenset[str] = frozenset()
    declines: frozenset[str] = frozenset()
    mixed_precision: bool = False

    @classmethod
    def of(
        cls,
        axes: Axes | None = None,
        checks: Collection[str] | None = None,
        offers: Collection[str] = (),
        leaves_alone: Collection[str] = (),
        declines: Collection[str] = (),
        mixed_precision: bool = False,
    ) -> "Declaration":
        by_family = {} if axes is None else axes if isinstance(axes, Mapping) else {"*": axes}
        declared = cls(
            tuple((pattern, _known("axes", own, AXES + OPTIONS)) for pattern, own in by_family.items()),
            _known("checks", _USUAL_CHECKS if checks is None else checks, CHECKS),
            _known("offers", offers, OFFERS),
            _known("leaves_alone", leaves_alone, AXES),
            _names("declines", declines),
            mixed_precision,
        )
        for name in sorted(declared.declines & declared.offers):
            raise ValueError(f"the port both offers and declines {name}")
        if mixed_precision and features.BFLOAT16 in declared.declines:
            raise ValueError("the port declares mixed_precision, but declines bfloat16")
        return declared

    @classmethod
    def of_port(cls, port: Any, hooks: Collection[str]) -> "Declaration":
        """`hooks` are the methods that it overrides."""
        for name in ("takes_tokens", "mixed_precision"):
            if not isinstance(value := getattr(port, name), bool):
                raise ValueError(f"the port declares {name}={value!r}, which is neither True nor False")
        _require_logits_split(port.split_logits)
        declines = _names("declines", port.declines)
        if port.takes_tokens:
            declines |= features.NEED_KEYWORDS
            if "generate" not in hooks:
                declines |= {features.GENERATION}
        return cls.of(port.axes, port.checks, port.offers, port.leaves_alone, declines, port.mixed_precision)

    def axes_for(self, family: str) -> frozenset[str] | None:
        """None where the port declares none."""
        return next((axes for pattern, axes in self.axes if fnmatchcase(family, pattern)), None)

    @property
    def usual_checks(self) -> frozenset[str]:
        return frozenset(each for each in self.checks if features.OF_CHECK.get(each) not in self.declines)


def declare(
    *,
    axes: Axes | None = None,
    checks: Collection[str] | None = None,
    offers: Collection[str] = (),
    leaves_alone: Collection[str] = (),
    declines: Collection[str] = (),
    takes_tokens: bool = False,
    split_logits: Mapping[str, str] | None = None,
    mixed_precision: bool = False,
) -> Callable[[Declared], Declared]:
    """Gives a port that is a function the attributes that a `Port` class would have."""
    attributes = dict(locals())

    def mark(function: Any) -> Any:
        for name, value in attributes.items():
            setattr(function, name, value)
        return function

    return mark


ATTRIBUTES = tuple(inspect.signature(declare).parameters)


def _require_logits_split(split: Any) -> None:
    if split is not None and not (
        isinstance(split, Mapping)
        and all(axis in ("cp", "tp") and along in tuple(LOGITS_DIMS) for axis, along in split.items())
    ):
        raise ValueError(
            f'the port declares split_logits={split!r}; write, say, {{"tp": "vocabulary", "cp": "sequence"}}'
        )


def _names(what: str, names: Any) -> frozenset[str]:
    if not _is_a_list(names) or not all(isinstance(each, str) for each in names):
        raise ValueError(f"the port declares {what}={names!r}, which is no list of names")
    return frozenset(names)


def _known(what: str, names: Collection[str], choices: Collection[str]) -> frozenset[str]:
    if not _is_a_list(names) or not all(each in choices for each in names):
        raise ValueError(f"the port declares {what}={names!r}, which is no list of {', '.join(choices)}")
    return frozenset(names)


def _is_a_list(value: Any) -> bool:
    return isinstance(value, Collection) and not isinstance(value, str)
