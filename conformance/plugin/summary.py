"""Gathers the cases' records, for the terminal, report.json and the exit code."""

from collections import Counter
from typing import Any

import pytest

from conformance.plugin import options
from conformance.plugin.settings import Settings
from conformance.report.records import write_report

# The attribute of a test report that holds the case's record.
RECORD = "hp_record"


class Summary:
    def __init__(self, config: pytest.Config, settings: Settings) -> None:
        self._settings = settings
        self._records: list[dict[str, Any]] = []
        self._has_the_last_word = not hasattr(config, "workerinput") and not config.getoption("collectonly")
        if settings.report and self._has_the_last_word:
            try:
                settings.report.mkdir(parents=True, exist_ok=True)
                # An earlier run's report must not pass for this one's, if this one is killed.
                write_report(settings.report, [], complete=False)
            except OSError as error:
                raise options.REPORT.error(
                    str(settings.report), f"it can't be written: {error.strerror}"
                ) from None

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if record := getattr(report, RECORD, None):
            self._records.append(record)

    def pytest_report_teststatus(self, report: pytest.TestReport) -> tuple[str, str, str] | None:
        return ("refused", "r", "REFUSED") if getattr(report, RECORD, {}).get("status") == "refused" else None

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        if not self._has_the_last_word:
            return
        is_red = not self._judged_something() or (self._settings.strict and self._stale())
        if is_red and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        if self._settings.report:
            ran_to_the_end = exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
            complete = ran_to_the_end and not session.shouldfail and not session.shouldstop
            write_report(self._settings.report, self._records, complete=complete, stale=self._stale())

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if not self._has_the_last_word:
            return
        terminalreporter.write_sep("-", "conformance")
        for line in self._lines():
            terminalreporter.write_line(line)

    def _judged_something(self) -> bool:
        return any(record["status"] in ("passed", "failed") for record in self._records)

    def _stale(self) -> list[str]:
        entries = self._settings.known_failures
        return [f"line {entry.line}: {entry.cases}" for entry in entries if entry.is_stale(self._records)]

    def _lines(self) -> list[str]:
        by_family: dict[str, Counter[str]] = {}
        remarks: Counter[str] = Counter()
        for record in sorted(self._records, key=lambda record: (record["family"], record["mesh"])):
            port = f" {record['port']}" if len(self._settings.ports) > 1 else ""
            by_family.setdefault(f"{record['family']} {record['mesh']}{port}", Counter())[
                record["status"]
            ] += 1
            remarks.update(f"note: {note}" for note in record["notes"])
            if record["status"] in ("refused", "skipped"):
                remarks[f"{record['status']}: {record['reason']}"] += 1
        lines = [
            f"{title}: {', '.join(f'{count} {status}' for status, count in sorted(counts.items()))}"
            for title, counts in by_family.items()
        ]
        lines += [f"{remark} ({count} x)" for remark, count in remarks.items()]
        lines += [f"STALE known failure, which passes now: {entry}" for entry in self._stale()]
        idle = [
            str(entry.line)
            for entry in self._settings.known_failures
            if not any(entry.covers(record["id"]) for record in self._records)
        ]
        if idle:
            lines.append(f"known failures that match no case of this run: line {', '.join(idle)}")
        if not self._judged_something():
            lines.append("no case passed or failed, so this run shows nothing and fails")
        if not self._settings.snapshots:
            lines.append("no snapshot was compared; --hp-snapshots DIR names their folder")
        if self._settings.report:
            lines.append(f"report: {self._settings.report / 'report.json'}")
        return lines
