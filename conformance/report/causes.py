"""Groups the failed cases by their cause, so that each cause is shown once."""

import textwrap
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from conformance.checks import CHECKS
from conformance.plan.meshes import parse_mesh
from conformance.report.matrix import Record

# Wrong values in one of these make those of the later checks wrong too, at other places.
_FEEDS = {
    "forward": tuple(check for check in CHECKS if check not in ("inventory", "forward", "layout")),
    "backward": ("encoder", "step", "dropout", "precision", "checkpoint"),
    "generation": ("sampling",),
    "step": ("checkpoint",),
}
_MODELS_LISTED = 20


@dataclass(frozen=True)
class Cause:
    """The first of `cases` has the finding that is shown."""

    cases: list[Record]

    def others(self) -> list[str]:
        """A line for each model and mesh, with its checks."""
        checks = defaultdict(list)
        for case in self.cases[1:]:
            checks[f"{case['family']} / {case['variant']} / {case['mesh']}"].append(case["check"])
        return [f"{model}: {', '.join(own)}" for model, own in checks.items()]

    def others_in_short(self) -> str:
        if not (lines := self.others()):
            return ""
        left_out = [f"and {len(lines) - _MODELS_LISTED} more models"] if lines[_MODELS_LISTED:] else []
        listed = textwrap.indent("\n".join([*lines[:_MODELS_LISTED], *left_out]), "    ")
        return f"\n  {len(self.cases) - 1} more cases share this cause:\n{listed}"


def causes_of(records: Iterable[Record]) -> list[Cause]:
    failed = sorted(
        (record for record in records if record["finding"]),
        key=lambda each: (
            CHECKS.index(each["check"]),
            each["variant"] != _model_of(each),
            len(each["mesh"]),
            each["id"],
        ),
    )
    by_model: dict[tuple[str, ...], list[Record]] = defaultdict(list)
    causes: list[Cause] = []
    cause_of: dict[str, Cause] = {}
    for record in failed:
        earlier = by_model[record["port"], record["family"], record["mesh"], _model_of(record)]
        if source := next((each for each in earlier if _feeds(each, record)), None):
            cause = cause_of[source["id"]]
        else:
            earlier.append(record)
            cause = next((each for each in causes if _are_alike(each.cases[0], record)), Cause([]))
        if not cause.cases:
            causes.append(cause)
        cause.cases.append(record)
        cause_of[record["id"]] = cause
    return causes


def _are_alike(first: Record, second: Record) -> bool:
    """At one place, a fault under tp and one under cp are two."""
    if _identity(first) != _identity(second):
        return False
    axes, others = (set(parse_mesh(each["mesh"]).names) for each in (first, second))
    return axes == others or not axes.isdisjoint(others)


def _model_of(record: Record) -> str:
    return record["finding"].get("variant", record["variant"])


def _feeds(earlier: Record, later: Record) -> bool:
    are_values = earlier["finding"]["kind"] == later["finding"]["kind"] == "value"
    return are_values and later["check"] in _FEEDS.get(earlier["check"], ())


def _identity(record: Record) -> tuple[str, ...]:
    """Two exceptions in one module are two causes."""
    finding = record["finding"]
    headline = finding["message"].partition("\n")[0] if finding["kind"] in ("crash", "structure") else ""
    return record["port"], finding["kind"], finding["where"], _model_of(record), headline
