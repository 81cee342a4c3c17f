"""Has coverage.py measure the judge and the ranks of one run, whichever xdist worker started them."""

import contextlib
from typing import Any

from conformance.report.coverage_table import CoveragePlan, merged, read_lines, write_coverage
from conformance.scratch import ScratchFolder


class CoverageRun:
    def __init__(self, plan: CoveragePlan) -> None:
        self._plan = plan
        self._scratch = ScratchFolder("hp-coverage-")
        self._folder = self._scratch.path
        # Not `source`, with which each of the ranks' many saves would walk the folders.
        patterns = [str(path if path.is_file() else path / "*") for path in plan.sources.values()]
        lines = [
            "[run]",
            f"data_file = {self._folder / 'data'}",
            "parallel = true",
            "core = sysmon",  # much the cheapest; Python 3.11 lacks it, and gets the usual one
            "disable_warnings = no-data-collected, no-sysmon",
            "include =",
            *(f"    {pattern}" for pattern in patterns),
        ]
        (self._folder / "settings.ini").write_text("\n".join(lines).replace("$", "$$"), "utf-8")

    def variables(self) -> dict[str, str | None]:
        """With these, coverage.py starts by itself in a new Python process, and with our settings."""
        overriding = dict.fromkeys(("COVERAGE_PROCESS_CONFIG", "COVERAGE_FILE"))
        return {"COVERAGE_PROCESS_START": str(self._folder / "settings.ini"), **overriding}

    def write(self) -> dict[str, Any]:
        parts = []
        for data_file in self._folder.glob("data.*"):
            with contextlib.suppress(ValueError):  # its rank was killed in mid-save, and counts for nothing
                parts.append(read_lines([data_file], self._folder))
        return write_coverage(self._plan, merged(parts))

    def close(self) -> None:
        self._scratch.close()
