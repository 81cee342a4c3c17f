"""Collects the cases and runs each as a pytest test."""

import pickle
import sys
from collections.abc import Generator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest
from syrupy.assertion import SnapshotAssertion

from conformance.baselines.known_failures import KnownFailure
from conformance.baselines.snapshots import compare_snapshot, snapshot_path
from conformance.baselines.stale_files import leftovers
from conformance.findings import Finding, Outcome
from conformance.judge.process import CLUSTER, JudgeProcess
from conformance.plan.cases import Case
from conformance.plan.selection import select_cases
from conformance.plugin import options
from conformance.plugin.coverage_run import CoverageRun
from conformance.plugin.rerun import rerun_line
from conformance.plugin.settings.reading import Settings, read_settings
from conformance.plugin.settings.request import Request
from conformance.plugin.summary import PICTURE, RECORD, Summary, has_the_last_word
from conformance.plugin.workers import ByReference, require_utf8_folders
from conformance.report.pictures import picture_of
from conformance.report.records import case_record, failure_text
from conformance.text import encodable

RUNNER = "conformance-runner"
_SETTINGS = "hp_settings"
_SUITE = Path(__file__).with_name("suite.py")
_OUTCOME = pytest.StashKey[Outcome]()


def start(config: pytest.Config) -> None:
    cluster = config.stash.get(CLUSTER, None)
    # An xdist worker takes the controller's, so that families are discovered once.
    handed_over = getattr(config, "workerinput", {}).get(_SETTINGS)
    judge, coverage = JudgeProcess(cluster), None
    request, settings, variables = (
        pickle.loads(handed_over) if handed_over else (Request.of(config), None, {})
    )
    if cluster and (config.getoption("numprocesses", None) or request.value(options.COV)):
        raise pytest.UsageError(f"-n and {options.COV.flag} don't work under torchrun")
    config.add_cleanup(judge.close)
    settings = settings or read_settings(request, judge)
    if config.getoption("tx", None):
        require_utf8_folders(config, settings.snapshots)
    if settings.coverage and has_the_last_word(config):
        coverage = CoverageRun(settings.coverage)
        config.add_cleanup(coverage.close)
        variables = coverage.variables()
    if variables:
        judge.restart_with(variables)
    config.pluginmanager.register(CaseRunner(request, settings, judge, variables), RUNNER)
    seeks_leftovers = request.fails_stale and has_the_last_word(config)
    problems = leftovers(settings, request.value(options.MODEL)) if seeks_leftovers else []
    config.pluginmanager.register(Summary(config, settings, coverage, problems), "conformance-summary")
    # The project's own tests run too only where the command line names them.
    named = config.args if config.args_source is pytest.Config.ArgsSource.ARGS else []
    already_there = any(Path(arg.partition("::")[0]).resolve() == _SUITE.resolve() for arg in named)
    config.args = named if already_there else [*named, str(_SUITE)]


class CaseRunner:
    """`variables` are those of the judge's environment."""

    def __init__(
        self, request: Request, settings: Settings, judge: JudgeProcess, variables: Mapping[str, str | None]
    ) -> None:
        self._request = request
        self._settings = settings
        self._cases = select_cases(settings)
        self._judge = judge
        self._variables = variables

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_setupnodes(self, config: pytest.Config) -> None:
        """xdist sends only UTF-8. The workers read our options from the pickle, not from these."""
        typed = config.invocation_params
        config.invocation_params = replace(typed, args=tuple(encodable(str(each)) for each in typed.args))

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput[_SETTINGS] = pickle.dumps((self._request, self._settings, self._variables))
        node.workerinput["mainargv"] = list(map(encodable, node.workerinput["mainargv"]))
        self.close()

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_make_scheduler(self, config: pytest.Config, log: Any) -> ByReference | None:
        """In place of the one that a bare -n gives."""
        return ByReference(config, log) if config.getoption("dist") == "load" else None

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if "hp_case" in metafunc.fixturenames:
            metafunc.parametrize("hp_case", self._cases, ids=[case.id for case in self._cases])

    def close(self) -> None:
        self._judge.close()

    def run(self, case: Case, item: pytest.Item, snapshot: SnapshotAssertion) -> None:
        outcome = item.stash[_OUTCOME] = self._settle(case, self._judge.judge(case), snapshot).encodable()
        sys.stdout.write(outcome.output)
        if outcome.finding:
            if known := self._known(case, outcome):
                headline = outcome.finding.message.partition("\n")[0]
                pytest.xfail(f"{known[0].reason}: {headline}".removeprefix(": "))
            pytest.fail(failure_text(case, outcome.finding, rerun_line(self._request, case)), pytrace=False)
        if outcome.status != "passed":
            pytest.skip(f"{outcome.status}: {outcome.reason}")

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, pytest.TestReport]:
        """The record rides on the report, so that it crosses from an xdist worker."""
        report = yield
        case = getattr(getattr(item, "callspec", None), "params", {}).get("hp_case")
        if case and (report.when == "call" or (report.when == "setup" and not report.passed)):
            outcome = item.stash.get(_OUTCOME, None) or _outcome_from_elsewhere(report)
            record = case_record(case, outcome, report.duration, rerun_line(self._request, case))
            if report.skipped and hasattr(report, "wasxfail"):
                record.update(status="xfailed", finding=None, reason=report.wasxfail)
                record["known_failure_lines"] = [entry.line for entry in self._known(case, outcome)]
            setattr(report, RECORD, record)
            if self._settings.report:
                setattr(report, PICTURE, picture_of(case, outcome.facts))
            if outcome.finding and (crash := getattr(report.longrepr, "reprcrash", None)):
                crash.message = outcome.finding.message  # for the one-line summary
        return report

    def _known(self, case: Case, outcome: Outcome) -> list[KnownFailure]:
        where = outcome.finding.where if outcome.finding else ""
        return [entry for entry in self._settings.known_failures if entry.explains(case.id, where)]

    def _settle(self, case: Case, outcome: Outcome, snapshot: SnapshotAssertion) -> Outcome:
        """Only a case that passed live meets its snapshot, so --snapshot-update can't bless a wrong port."""
        finding, passing = None, self._settings.passing
        if outcome.status == "refused" and self._settings.strict:
            finding = Finding(
                "structure", case.port.as_typed, (), f"refused under --hp-strict: {outcome.reason}"
            )
        elif passing and (objection := passing.objection(case.id, outcome.status, outcome.reason)):
            finding = Finding("structure", case.port.as_typed, (), objection)
        elif outcome.status == "passed" and self._settings.snapshots:
            path = snapshot_path(self._settings.snapshots, case, self._request.value(options.MODEL))
            if outcome.facts is not None:
                finding = compare_snapshot(snapshot, path, outcome.facts)
            elif self._request.fails_stale and path.exists():
                finding = Finding("snapshot", str(path), (), f"the case has no facts for the snapshot {path}")
        return replace(outcome, status="failed", finding=finding) if finding else outcome


def _outcome_from_elsewhere(report: pytest.TestReport) -> Outcome:
    """A fixture, a marker or another plugin ended the test before the judge had spoken."""
    if report.failed:
        return Outcome("failed", Finding("crash", "pytest", (), report.longreprtext))
    return Outcome("skipped", reason=report.longreprtext)
