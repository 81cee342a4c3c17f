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
from conformance.baselines.stale_files import stale_files
from conformance.findings import Finding, Outcome
from conformance.judge.process import CLUSTER, JudgeProcess
from conformance.plan.cases import Case
from conformance.plan.narrowing import Narrower, Result
from conformance.plugin import options
from conformance.plugin.coverage_run import CoverageRun
from conformance.plugin.failures import FailuresByCause
from conformance.plugin.rerun import rerun_line
from conformance.plugin.settings.reading import Settings, read_settings
from conformance.plugin.settings.request import Request
from conformance.plugin.summary import PICTURE, RECORDS, Summary, has_the_last_word
from conformance.plugin.workers import ByReference, require_utf8_folders
from conformance.report.pictures import picture_of
from conformance.report.records import case_record, failure_text
from conformance.text import encodable, some_of

RUNNER = "conformance-runner"
_SETTINGS = "hp_settings"
_SUITE = Path(__file__).with_name("suite.py")
_RESULTS = pytest.StashKey[list[Result]]()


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
    config.pluginmanager.register(FailuresByCause(), "conformance-failures")
    seeks_stale_files = request.fails_stale and has_the_last_word(config)
    problems = stale_files(settings, settings.stored) if seeks_stale_files else []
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
        self._cases = settings.cases()
        self._narrower = Narrower(judge.judge, self._is_known)
        self._selected: set[str] = set()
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

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._selected = {case.id for case in map(_case_of, session.items) if case}

    def close(self) -> None:
        self._judge.close()

    def run(self, case: Case, item: pytest.Item, snapshot: SnapshotAssertion) -> None:
        if replace(case, check="backward").id not in self._selected:  # -k or --lf may have left it out
            case = replace(case, beside_backward=False)
        results = [self._settle(result, snapshot) for result in self._narrower.results(case)]
        item.stash[_RESULTS] = results
        shown = _deciding(results)
        sys.stdout.write(shown.outcome.output)
        outcome = shown.explained.encodable()
        if outcome.finding and not shown.is_known:
            pytest.fail(failure_text(case, outcome.finding, self._rerun_line(shown)), pytrace=False)
        if outcome.status != "passed":
            reasons = self._reasons(results)
            if shown.is_known:
                pytest.xfail(reasons)
            pytest.skip(f"{outcome.status}: {reasons}")

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, pytest.TestReport]:
        """The records ride on the report, so that they cross from an xdist worker."""
        report = yield
        case = _case_of(item)
        if case and (report.when == "call" or (report.when == "setup" and not report.passed)):
            results = item.stash.get(_RESULTS, None) or [Result(case, case, _outcome_from_elsewhere(report))]
            setattr(report, RECORDS, records := self._records(case, results, report))
            if self._settings.report and (passed := [each for each in results if each.outcome.facts]):
                setattr(report, PICTURE, picture_of(passed[0].judged, passed[0].outcome.facts))
            if records[0]["finding"] and (crash := getattr(report.longrepr, "reprcrash", None)):
                crash.message = records[0]["finding"]["message"]  # for the one-line summary
            if _RESULTS in item.stash:
                del item.stash[_RESULTS]
        return report

    def _records(self, case: Case, results: list[Result], report: pytest.TestReport) -> list[dict[str, Any]]:
        """The case's own, then those of the models that passed in its place."""
        shown = _deciding(results)
        outcome = shown.explained.encodable()
        if outcome.reason:
            outcome = replace(outcome, reason=self._reasons(results))
        record = case_record(case, outcome, report.duration, self._rerun_line(shown), shown.narrowed)
        if report.skipped and hasattr(report, "wasxfail"):
            record.update(status="xfailed", finding=None, output="", reason=report.wasxfail)
        record["known_failure_lines"] = sorted(
            {entry.line for each in results for entry in self._known(each)}
        )
        others = [each for each in results[1:] if each.outcome.status == "passed"]
        return [record, *(case_record(each.judged, each.outcome.encodable(), 0, "") for each in others)]

    def _rerun_line(self, result: Result) -> str:
        return rerun_line(self._request, result.narrowed, result.outcome.earlier_checks)

    def _reasons(self, results: list[Result]) -> str:
        return "; ".join(dict.fromkeys(filter(None, map(self._reason, results))))

    def _reason(self, result: Result) -> str | None:
        outcome = result.explained.encodable()
        if outcome.finding and (known := self._known(result)):
            headline = outcome.finding.message.partition("\n")[0]
            return f"{known[0].reason}: {headline}".removeprefix(": ")
        return outcome.reason

    def _is_known(self, case: Case, where: str) -> bool:
        return any(entry.explains(case.id, encodable(where)) for entry in self._settings.known_failures)

    def _known(self, result: Result) -> list[KnownFailure]:
        finding, ids = result.outcome.encodable().finding, (result.judged.id, result.narrowed.id)
        entries = self._settings.known_failures
        return [
            entry for entry in entries if finding and any(entry.explains(each, finding.where) for each in ids)
        ]

    def _settle(self, result: Result, snapshot: SnapshotAssertion) -> Result:
        """Only a case that passed live meets its snapshot, so --snapshot-update can't bless a wrong port."""
        case, outcome, finding, passing = result.judged, result.explained, None, self._settings.passing
        if outcome.status == "refused" and self._settings.strict:
            finding = Finding(
                "structure", case.port.as_typed, (), f"refused under --hp-strict: {result.outcome.reason}"
            )
        elif outcome.unreached and self._settings.strict:
            message = (
                f"no batch reaches these weights, which --hp-strict forbids: {some_of(outcome.unreached)}"
            )
            finding = Finding("structure", outcome.unreached[0], (), message)
            result = replace(result, is_narrowed=False)
        elif passing and (objection := passing.objection(case.id, outcome.status, outcome.reason)):
            finding = Finding("structure", case.port.as_typed, (), objection)
            result = Result(case, case, outcome, is_narrowed=False)  # its rerun line must meet the list too
        elif outcome.status == "passed" and self._settings.snapshots:
            path = snapshot_path(self._settings.snapshots, case, self._settings.model_as_typed)
            if outcome.facts is not None:
                finding = compare_snapshot(snapshot, path, outcome.facts)
            elif self._request.fails_stale and path.exists():
                finding = Finding("snapshot", str(path), (), f"the case has no facts for the snapshot {path}")
            result = replace(result, is_narrowed=False)
        if finding is None:
            return result
        result = replace(result, outcome=replace(result.outcome, status="failed", finding=finding))
        return replace(result, is_known=bool(self._known(result)))


def _case_of(item: pytest.Item) -> Case | None:
    return getattr(getattr(item, "callspec", None), "params", {}).get("hp_case")


def _deciding(results: list[Result]) -> Result:
    """A new failure in any of a case's models, or else the outcome of the whole one."""
    return next((each for each in results if each.outcome.finding and not each.is_known), results[0])


def _outcome_from_elsewhere(report: pytest.TestReport) -> Outcome:
    """A fixture, a marker or another plugin ended the test before the judge had spoken."""
    if report.failed:
        return Outcome("failed", Finding("crash", "pytest", (), report.longreprtext))
    return Outcome("skipped", reason=report.longreprtext)
