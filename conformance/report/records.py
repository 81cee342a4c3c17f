"""report.json. Fields may be added; none may go or change its meaning."""

import json
import os
import textwrap
from collections.abc import Sequence
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

from conformance.cases import Case
from conformance.findings import Finding, Outcome

SCHEMA = 1


def case_record(case: Case, outcome: Outcome, seconds: float, rerun: str) -> dict[str, Any]:
    finding = outcome.finding
    return {
        "id": case.id,
        "family": case.subject.family.name,
        "variant": case.subject.variant.name,
        "port": case.port.as_typed,
        "mesh": case.mesh.as_typed,
        "check": case.check,
        "seconds": round(seconds, 3),
        "status": outcome.status,
        "finding": finding and {**asdict(finding), "ranks": list(finding.ranks), "rerun": rerun},
        "reason": outcome.reason,
        "notes": outcome.notes,
        "known_failure_lines": [],
    }


def failure_text(case: Case, finding: Finding, rerun: str) -> str:
    details = f"{finding.message}\nrerun: {rerun}" if rerun else finding.message
    return f"FAILED {' / '.join(case.coordinates)}\n{textwrap.indent(details, '  ')}"


def write_report(
    folder: Path, records: list[dict[str, Any]], *, complete: bool, stale: Sequence[str] = ()
) -> None:
    report = {
        "schema": SCHEMA,
        "versions": {name: version(name) for name in ("torch", "transformers", "hyper-parallel")},
        "complete": complete,
        "stale_known_failures": list(stale),
        "cases": sorted(records, key=lambda record: record["id"]),
    }
    draft = folder / f"report.json.{os.getpid()}"
    draft.write_text(json.dumps(report, indent=1) + "\n")
    draft.replace(folder / "report.json")
