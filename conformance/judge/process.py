"""The pytest process's handle on the judge. Torch is imported only on the other side."""

from collections.abc import Mapping
from pkgutil import resolve_name
from typing import Any

import pytest

from conformance.checks import CHECKS
from conformance.families.catalogue import FAMILIES
from conformance.families.subject import Subject
from conformance.findings import THE_REFERENCE, Finding, Outcome
from conformance.plan.cases import Case, PortSpec
from conformance.plan.limits import Limits
from conformance.ports.declaration import Declaration
from conformance.ranks.cluster import Cluster
from conformance.ranks.diagnosis import stopped_at
from conformance.ranks.launcher import Server
from conformance.ranks.quota import Quota
from conformance.ranks.worker import Died, Returned, Worker

# Set only under torchrun.
CLUSTER = pytest.StashKey[Cluster]()
PRELOAD = [
    "conformance.judge.verdict",
    "conformance.judge.queries",
    "conformance.ports.hyper_parallel.port",
    *(f"conformance.checks.{check}" for check in CHECKS),
    *(
        f"transformers.models.{name}.modeling_{name}"
        for name in (each.removesuffix("_text") for each in FAMILIES)
    ),
]


class JudgeFailed(Exception):
    def __init__(self, message: str, output: str) -> None:
        super().__init__(message)
        self.output = output


class ReferenceOverran(JudgeFailed):
    pass


class JudgeProcess:
    """Starts with the first call, so that collecting, and an xdist controller, mostly start nothing."""

    def __init__(self, cluster: Cluster | None = None) -> None:
        self._cluster = cluster
        self._variables: Mapping[str, str | None] = {}
        self._running: tuple[Server, Worker] | None = None
        self._quota = Quota(output=Limits().output_bytes)
        self._overruns: dict[tuple[Subject, str, Limits, float], Finding] = {}

    def judge(self, case: Case) -> Outcome:
        # On another mesh, or for another port, the reference would only take as long again.
        work = (case.subject, case.check, case.limits, case.timeout)
        if work in self._overruns:
            return Outcome("failed", self._overruns[work])
        self.keep_to(case.limits)
        server, worker = self._started()
        try:
            outcome = self.ask("conformance.judge.verdict:judge", case, self._cluster or server.launcher)
        except ReferenceOverran as overran:
            self._overruns[work] = Finding("hang", THE_REFERENCE, (), str(overran))
            return Outcome("failed", self._overruns[work], output=overran.output)
        except JudgeFailed as failed:
            return Outcome("failed", Finding("crash", "the judge", (), str(failed)), output=failed.output)
        outcome.output += worker.new_output()
        return outcome

    def declaration_of(self, port: PortSpec, limits: Limits, timeout: float) -> Declaration | str:
        launcher = self._cluster or self._started()[0].launcher
        return self.ask("conformance.judge.queries:declaration_of", port, launcher, limits, timeout)

    def ask(self, function: str, *args: Any) -> Any:
        """Calls `package.module:function` in the judge's process."""
        server, worker = self._started()
        try:
            reply = worker.call(_call, function, args)
        except BaseException:  # Ctrl-C, or a plugin's timeout: the late reply must not reach another case
            self.close()
            raise
        if isinstance(reply, Returned):
            return reply.value
        output, place, excess = server.log() + worker.new_output(), stopped_at(worker), worker.read("excess")
        self.close()
        if not isinstance(reply, Died):
            raise JudgeFailed(f"the judge's process raised {reply.summary}", output)
        if reply.overran:
            message = f"the reference {reply.how} (--hp-reference-timeout raises the limit) and was stopped"
            raise ReferenceOverran(message + place, output)
        guess = "" if excess else "; is the machine out of memory?"
        raise JudgeFailed(f"the judge's process {reply.how}{place}{guess}", output)

    def keep_to(self, limits: Limits) -> None:
        """What a reference prints has the limit of a rank's output."""
        if (quota := Quota(output=limits.output_bytes)) != self._quota:
            self.close()
            self._quota = quota

    def restart_with(self, variables: Mapping[str, str | None]) -> None:
        """From the next call on, the judge and its ranks have these in their environment."""
        self.close()
        self._variables = variables

    def close(self) -> None:
        if self._running:
            server, worker = self._running
            self._running = None
            worker.close()
            server.close()

    def _started(self) -> tuple[Server, Worker]:
        if self._running is None:
            server = Server(PRELOAD, variables=self._variables)
            self._running = server, server.launcher.launch(self._quota)
        return self._running


def _call(function: str, args: tuple[Any, ...]) -> Any:
    return resolve_name(function)(*args)
