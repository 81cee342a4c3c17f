"""report.json. Fields may be added; none may go or change its meaning."""

import json
import math
import textwrap
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from conformance.families.subject import Variant
from conformance.findings import Finding, Outcome, Reading
from conformance.plan.cases import Case
from conformance.ranks.cluster import Cluster
from conformance.report.files import replace_text
from conformance.report.page import render
from conformance.report.pictures import Gallery
from conformance.text import encodable

SCHEMA = 1
_READINGS_KEPT = 150


def case_record(
    case: Case, outcome: Outcome, seconds: float, rerun: str, narrowed: Case | None = None
) -> dict[str, Any]:
    """`narrowed` is the model that the finding is of."""
    finding = outcome.finding
    return {
        "id": case.id,
        "family": case.subject.family.name,
        "variant": case.subject.variant.name,
        "conditions": list(case.subject.variant.conditions),
        "port": encodable(case.port.as_typed),
        "mesh": case.mesh.as_typed,
        "check": case.check,
        "seconds": round(seconds, 3),
        "status": outcome.status,
        "finding": finding and _finding_record(finding, rerun, (narrowed or case).subject.variant),
        "reason": outcome.reason,
        "notes": outcome.notes,
        "unreached": list(outcome.unreached),
        "declined": list(outcome.declined),
        "output": encodable(outcome.output) if finding else "",
        "known_failure_lines": [],
    }


def _finding_record(finding: Finding, rerun: str, variant: Variant) -> dict[str, Any]:
    readings = [
        {"name": each.name, "error": _rounded(each.error), "bound": _rounded(each.bound)}
        for each in _thinned(finding.readings, finding.where)
    ]
    model = {"variant": variant.name, "conditions": list(variant.conditions)}
    return {**vars(finding), "ranks": list(finding.ranks), "readings": readings, **model, "rerun": rerun}


def _thinned(readings: Sequence[Reading], where: str) -> list[Reading]:
    """Of each stretch of a deep model, the one that the finding names, or else the worst."""
    stretch = math.ceil(len(readings) / _READINGS_KEPT) or 1
    return [
        max(
            readings[start : start + stretch],
            key=lambda each: (each.name == where, each.error > each.bound, each.error),
        )
        for start in range(0, len(readings), stretch)
    ]


def _rounded(value: float) -> float | None:
    """JSON has no infinity, and a plot no room for what is next to it."""
    return float(f"{value:.3g}") if value < 1e300 else None


def failure_text(case: Case, finding: Finding, rerun: str) -> str:
    details = f"{finding.message}\nrerun: {rerun}" if rerun else finding.message
    return f"FAILED {' / '.join(case.coordinates)}\n{textwrap.indent(details, '  ')}"


def write_report(
    folder: Path,
    records: list[dict[str, Any]],
    *,
    complete: bool,
    run: dict[str, Any] | None = None,
    stale: Sequence[str] = (),
    problems: Sequence[str] = (),
    gallery: Gallery | None = None,
    coverage: dict[str, Any] | None = None,
    cluster: Cluster | None = None,
    shrunk: dict[str, Any] | None = None,
) -> None:
    report = {
        "schema": SCHEMA,
        "versions": {name: version(name) for name in ("torch", "transformers", "hyper-parallel")},
        "run": run,
        "complete": complete,
        "stale_known_failures": list(stale),
        "problems": list(problems),
        "torchrun": cluster
        and {
            "world_size": cluster.world_size,
            "nodes": cluster.nodes,
            "device": cluster.device_type,
            "backend": cluster.backend,
        },
        "shrunk": shrunk,
        "cases": sorted(records, key=lambda record: record["id"]),
        **(gallery or Gallery()).fields(),
        "coverage": coverage,
    }
    replace_text(folder / "report.json", json.dumps(report, indent=1) + "\n")
    replace_text(folder / "index.html", render(report))
