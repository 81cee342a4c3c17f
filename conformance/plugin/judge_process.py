"""The pytest process's handle on the judge. Torch is imported only on the other side."""

from collections.abc import Sequence

from conformance.cases import Case
from conformance.findings import Finding, Outcome
from conformance.ranks.launcher import Launcher, Server
from conformance.ranks.worker import Died, Returned, Worker


class JudgeProcess:
    """Starts with the first case, so that collecting, and an xdist controller, start nothing."""

    def __init__(self, preload: Sequence[str]) -> None:
        self._preload = preload
        self._running: tuple[Server, Worker] | None = None

    def judge(self, case: Case) -> Outcome:
        if self._running is None:
            server = Server(self._preload)
            self._running = server, server.launcher.launch()
        server, worker = self._running
        try:
            reply = worker.call(_judge, case, server.launcher)
        except BaseException:  # Ctrl-C, or a plugin's timeout: the late reply must not reach another case
            self.close()
            raise
        if isinstance(reply, Returned):
            reply.value.output += worker.new_output()
            return reply.value
        how = (
            f"{reply.how}; is the machine out of memory?"
            if isinstance(reply, Died)
            else f"raised {reply.summary}"
        )
        output = server.log() + worker.new_output()
        self.close()
        return Outcome(
            "failed", Finding("crash", "the judge", (), f"the judge's process {how}"), output=output
        )

    def close(self) -> None:
        if self._running:
            server, worker = self._running
            self._running = None
            worker.close()
            server.close()


def _judge(case: Case, launcher: Launcher) -> Outcome:
    from conformance.judge import judge

    return judge(case, launcher)
