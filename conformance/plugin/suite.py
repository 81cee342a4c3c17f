"""The test that pytest collects, once for each case."""

from collections.abc import Iterator

import pytest
from syrupy.assertion import SnapshotAssertion

from conformance.plan.cases import Case
from conformance.plugin.session import RUNNER, CaseRunner


@pytest.fixture(scope="session")
def hp_runner(pytestconfig: pytest.Config) -> Iterator[CaseRunner]:
    runner = pytestconfig.pluginmanager.get_plugin(RUNNER)
    assert isinstance(runner, CaseRunner)
    yield runner
    runner.close()


def test_case(
    hp_case: Case, hp_runner: CaseRunner, snapshot: SnapshotAssertion, request: pytest.FixtureRequest
) -> None:
    hp_runner.run(hp_case, request.node, snapshot)


# Collected whatever a project's `python_functions` says.
test_case.__test__ = True  # type: ignore[attr-defined]
