"""Shows each cause once in the terminal. The counts, the JUnit file and the exit code keep every case."""

import copy
from collections.abc import Generator

import pytest

from conformance.plugin.summary import RECORDS
from conformance.report.causes import causes_of


class FailuresByCause:
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(
        self, terminalreporter: pytest.TerminalReporter
    ) -> Generator[None, None, None]:
        """pytest prints its failures within this hook, and its counts after it."""
        if not (failed := terminalreporter.stats.get("failed")):
            return (yield)
        ours = {
            record["id"]: (record, report)
            for report in failed
            for record in getattr(report, RECORDS, [])[:1]
            if record["finding"] and record["finding"]["where"] != "pytest"
        }
        grouped = {id(report) for _, report in ours.values()}
        shown = [report for report in failed if id(report) not in grouped]
        for cause in causes_of(record for record, _ in ours.values()):
            first = copy.copy(ours[cause.cases[0]["id"]][1])
            if others := cause.others_in_short():
                first.longrepr = first.longreprtext + others
            shown.append(first)
        terminalreporter.stats["failed"] = shown
        try:
            return (yield)
        finally:
            terminalreporter.stats["failed"] = failed
