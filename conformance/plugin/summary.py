"""Gathers the cases' records, for the terminal, the report and the exit code."""

import contextlib
import time
from collections import Counter
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

import pytest

from conformance.judge.process import CLUSTER
from conformance.plugin import options
from conformance.plugin.coverage_run import CoverageRun
from conformance.plugin.rerun import shell_line
from conformance.plugin.settings.reading import Settings
from conformance.report.coverage_table import coverage_lines, under_floors
from conformance.report.matrix import matrix_lines
from conformance.report.ownership import in_the_way_of_a_report, in_the_way_of_coverage
from conformance.report.pictures import Gallery
from conformance.report.records import write_report
from conformance.report.shrinkage import shrinkage_lines, shrinkage_record

# The attributes of a test report that hold its records, the case's own first, and what the report may draw.
RECORDS = "hp_records"
PICTURE = "hp_picture"
# How much of a killed run its report may lack.
_REWRITE_SECONDS = 10


class Summary:
    """`problems` fail the run although no case has failed."""

    def __init__(
        self, config: pytest.Config, settings: Settings, coverage: CoverageRun | None, problems: list[str]
    ) -> None:
        self._settings = settings
        self._coverage = coverage
        self._problems = problems
        self._cluster = config.stash.get(CLUSTER, None)
        self._by_id: dict[str, dict[str, Any]] = {}
        self._run = {
            "started": datetime.now().astimezone().isoformat(" ", "seconds"),
            "command": shell_line(["pytest", *map(str, config.invocation_params.args)]),
            "dtype": settings.dtype,
            "seed": settings.seed,
        }
        self._shrunk = shrinkage_record(settings.families, settings.model_as_typed)
        self._gallery = Gallery()
        self._tables: dict[str, Any] | None = None
        self._written: list[str] = []
        self._written_at = 0.0
        self._complete = False
        self._lost_a_worker = False
        self._has_the_last_word = has_the_last_word(config)
        if self._has_the_last_word:
            self._try_the_folders()

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, error: object) -> None:
        self._lost_a_worker |= bool(error)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not self._has_the_last_word or not (records := getattr(report, RECORDS, None)):
            return
        is_the_first = not self._by_id
        self._by_id |= {record["id"]: record for record in records[1:] if record["id"] not in self._by_id}
        self._by_id[records[0]["id"]] = records[0]
        if picture := getattr(report, PICTURE, None):
            self._gallery.offer(records[0], picture)
        if is_the_first or time.monotonic() - self._written_at > _REWRITE_SECONDS:
            with contextlib.suppress(OSError):  # the last write will say so
                self._write_report()

    def pytest_report_teststatus(self, report: pytest.TestReport) -> tuple[str, str, str] | None:
        records = getattr(report, RECORDS, None)
        return ("refused", "r", "REFUSED") if records and records[0]["status"] == "refused" else None

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        if not self._has_the_last_word:
            return
        ran_to_the_end = exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
        self._complete = ran_to_the_end and not (
            session.shouldfail or session.shouldstop or self._lost_a_worker
        )
        self._settle_passing_list()
        if self._coverage and self._settings.coverage and self._complete:
            with self._writing("coverage", self._settings.coverage.folder):
                self._tables = self._coverage.write()
                self._problems += under_floors(self._tables)
        if self._settings.report:
            with self._writing(
                "report", f"{self._settings.report / 'report.json'}, and index.html beside it"
            ):
                self._write_report()
        is_red = self._problems or not self._judged_something() or (self._settings.strict and self._stale())
        if is_red and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if not self._has_the_last_word:
            return
        terminalreporter.write_sep("-", "conformance")
        lines = coverage_lines(self._tables) if self._tables else []
        lines += shrinkage_lines(self._shrunk)
        lines += matrix_lines(self._records, terminalreporter.config.get_terminal_writer().fullwidth)
        for line in [*lines, *self._remarks(), *self._written]:
            terminalreporter.write_line(line)
        for problem in self._problems:
            terminalreporter.write_line(f"RUN FAILED: {problem}", red=True)

    @property
    def _records(self) -> list[dict[str, Any]]:
        return list(self._by_id.values())

    def _try_the_folders(self) -> None:
        """Before the run, not after it."""
        option, folder = options.REPORT, self._settings.report
        try:
            if folder:
                _refuse_to_replace(option, folder, in_the_way_of_a_report(folder))
                folder.mkdir(parents=True, exist_ok=True)
                # An earlier run's report must not pass for this one's, if this one is killed.
                self._write_report()
            if self._settings.coverage:
                option, folder = options.COV, self._settings.coverage.folder
                _refuse_to_replace(option, folder, in_the_way_of_coverage(folder))
                folder.mkdir(parents=True, exist_ok=True)
                (folder / "coverage.xml").touch()
                (folder / "coverage.xml").unlink(missing_ok=True)
        except OSError as error:
            raise option.error(str(folder), f"it can't be written: {error.strerror}") from None

    @contextlib.contextmanager
    def _writing(self, what: str, where: object) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            self._problems.append(f"the {what} can't be written: {error}")
        else:
            self._written.append(f"{what}: {where}")

    def _write_report(self) -> None:
        if self._settings.report:
            write_report(
                self._settings.report,
                self._records,
                complete=self._complete,
                run=self._run,
                stale=self._stale(),
                problems=self._problems,
                gallery=self._gallery,
                coverage=self._tables,
                cluster=self._cluster,
                shrunk=self._shrunk,
            )
        self._written_at = time.monotonic()

    def _settle_passing_list(self) -> None:
        if not (passing := self._settings.passing):
            return
        for record in self._records:  # those that a marker or another plugin skipped; the others have failed
            if objection := passing.objection(record["id"], record["status"], record["reason"]):
                self._problems.append(f"{record['id']}: {objection}")
        new = {record["id"] for record in self._records if record["status"] == "passed"} - passing.ids
        if self._settings.updates_passing:
            with self._writing("passing list", f"{len(new)} added to {passing.path}"):
                passing.add(new)
        elif new:
            self._written.append(
                f"passing list: {len(new)} not in it yet; {options.PASSING_UPDATE} adds them"
            )

    def _judged_something(self) -> bool:
        return any(record["status"] in ("passed", "failed") for record in self._records)

    def _stale(self) -> list[str]:
        entries = self._settings.known_failures
        return [f"line {entry.line}: {entry.cases}" for entry in entries if entry.is_stale(self._records)]

    def _remarks(self) -> list[str]:
        remarks: Counter[str] = Counter()
        for record in sorted(self._records, key=lambda record: (record["family"], record["mesh"])):
            remarks.update(f"note: {note}" for note in record["notes"])
            if record["status"] in ("refused", "skipped"):
                remarks[f"{record['status']}: {record['reason']}"] += 1
        lines = [f"{remark} ({count} x)" for remark, count in remarks.items()]
        lines += [f"STALE known failure, which passes now: {entry}" for entry in self._stale()]
        idle = [
            str(entry.line)
            for entry in self._settings.known_failures
            if not any(map(entry.covers, self._by_id)) and not entry.was_used(self._records)
        ]
        if idle:
            lines.append(f"known failures that match no case of this run: line {', '.join(idle)}")
        if not self._judged_something():
            lines.append("no case passed or failed, so this run shows nothing and fails")
        if not self._settings.snapshots:
            lines.append("no snapshot was compared; --hp-snapshots DIR names their folder")
        if not self._complete:
            lines.append("the run did not reach its end, so these results are incomplete")
        return lines


def _refuse_to_replace(option: options.Option, folder: Path, users_file: Path | None) -> None:
    if users_file:
        problem = f"its {users_file.name} is no earlier run's, and would be overwritten; name another folder"
        raise option.error(str(folder), problem)


def has_the_last_word(config: pytest.Config) -> bool:
    return not hasattr(config, "workerinput") and not config.getoption("collectonly")
