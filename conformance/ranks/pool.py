"""A process group that stays alive between calls and is replaced after any failure."""

import time
from collections.abc import Callable
from typing import Any, TypeVar

from conformance.findings import Failure
from conformance.ranks import group, own_time, tensor_pickling
from conformance.ranks.cluster import Cluster
from conformance.ranks.diagnosis import explain_errors, explain_hang
from conformance.ranks.journal import POINT_TO_POINT, Call, find_disagreement, read_journal
from conformance.ranks.launcher import Launcher
from conformance.ranks.quota import UNLIMITED, Quota
from conformance.ranks.worker import Reply, Returned, Worker, encode_request

Result = TypeVar("Result")

_POLL_SECONDS = 0.25
_GRACE_SECONDS = 0.5
_START_SECONDS = 120.0
# In timeouts: how long all ranks may compute without a collective, and how long one call may take.
_SILENCE_LIMIT = 4
_CALL_LIMIT = 30


class RankPool:
    """`timeout` is the longest that a rank may wait for another. `quota` is each rank's."""

    def __init__(
        self, launcher: Launcher | Cluster, world_size: int, timeout: float, quota: Quota = UNLIMITED
    ) -> None:
        self.world_size = world_size
        self.timeout = timeout
        self.quota = quota
        self.shares_files = launcher.shares_files
        self._launcher = launcher
        self._workers: list[Worker] = []
        self._output = ""

    def run(
        self,
        function: Callable[..., Result],
        *args: Any,
        timeout: float | None = None,
        meanwhile: Callable[[], object] | None = None,
    ) -> list[Result]:
        """Calls `function(*args)` on every rank, and `meanwhile` here. Returns the results by rank."""
        request = encode_request(function, args)
        try:
            if not self._workers:
                self._start()
            return self._exchange([request] * self.world_size, timeout or self.timeout, meanwhile)
        except BaseException:
            self.close()
            raise

    def new_output(self) -> str:
        """What the ranks have printed since the last call, those that have ended included."""
        outputs = [worker.new_output() for worker in self._workers]
        fresh = "".join(f"[rank {rank}]\n{text}\n" for rank, text in enumerate(outputs) if text)
        earlier, self._output = self._output, ""
        return earlier + fresh

    def close(self) -> None:
        self._output = self.new_output()
        for worker in self._workers:
            worker.close()
        self._workers = []

    def _start(self) -> None:
        tensor_pickling.use_for_messages()
        self._workers, meeting = self._launcher.launch_ranks(self.world_size, self.quota)
        # Ours must expire first: gloo's own timeout names the rank that waited, not the one at fault.
        gloo_timeout = min(_START_SECONDS + _CALL_LIMIT * self.timeout, own_time.LONGEST_SECONDS)
        requests = [
            encode_request(
                group.join, (rank, self.world_size, meeting, worker.files.path("calls"), gloo_timeout)
            )
            for rank, worker in enumerate(self._workers)
        ]
        self._exchange(requests, _START_SECONDS)

    def _exchange(
        self, requests: list[bytes], timeout: float, meanwhile: Callable[[], object] | None = None
    ) -> list[Any]:
        with own_time.paused():
            for worker, request in zip(self._workers, requests, strict=True):
                worker.clear_journal()
                worker.send(request)
        if meanwhile:
            meanwhile()
        with own_time.paused():
            return self._results(self._await_replies(timeout))

    def _results(self, replies: dict[int, Reply]) -> list[Any]:
        disagreement = find_disagreement(self.journals())
        values = [reply.value for _, reply in sorted(replies.items()) if isinstance(reply, Returned)]
        if len(values) < self.world_size:
            raise explain_errors(self._workers, replies, disagreement)
        if disagreement:  # gloo paired unlike calls, or one is left to pair with a later case's
            raise Failure("hang", disagreement.where, disagreement.ranks, disagreement.message)
        return values

    def _await_replies(self, timeout: float) -> dict[int, Reply]:
        """Every rank's reply or, soon after one went wrong, those that have come."""
        replies: dict[int, Reply] = {}
        started = progressed = time.monotonic()
        went_wrong_at = None
        journal_sizes = [0] * self.world_size
        while busy := [rank for rank in range(self.world_size) if rank not in replies]:
            self._launcher.wait([self._workers[rank] for rank in busy], _POLL_SECONDS)
            arrived = {rank: self._reply_of(rank) for rank in busy if self._workers[rank].has_reply()}
            replies.update(arrived)
            now = time.monotonic()
            sizes = [worker.journal_size() for worker in self._workers]
            if any(not isinstance(reply, Returned) for reply in replies.values()):
                went_wrong_at = went_wrong_at or now
                if now - went_wrong_at > _GRACE_SECONDS:
                    break
            elif arrived or (sizes != journal_sizes and now - started < _CALL_LIMIT * timeout):
                journal_sizes, progressed = sizes, now
            elif now - progressed > min(timeout, _GRACE_SECONDS):
                self._raise_if_hung(busy, now - progressed, timeout)
        return replies

    def _reply_of(self, rank: int) -> Reply:
        try:
            return self._workers[rank].receive()
        except Failure:
            raise
        except Exception as error:  # such as an object of a class that only the port's process has
            message = f"what rank {rank} returned can't be read: {type(error).__name__}: {error}"
            raise Failure("crash", f"rank {rank}", [rank], message) from None

    def _raise_if_hung(self, busy: list[int], stalled: float, timeout: float) -> None:
        journals = self.journals()
        disagreement = find_disagreement(journals)
        # A rank that has finished will not join any more, so there is nothing to wait for.
        is_certain = disagreement and (disagreement.certain or set(disagreement.ranks) - set(busy))
        awaits_a_peer = any(journals[rank] and journals[rank][-1].op in POINT_TO_POINT for rank in busy)
        one_waits = disagreement or awaits_a_peer or len(busy) < self.world_size
        if is_certain or stalled > (1 if one_waits else _SILENCE_LIMIT) * timeout:
            raise explain_hang(self._workers, busy, disagreement, stalled)

    def journals(self) -> list[list[Call]]:
        """Each rank's collectives in the latest call."""
        return [read_journal(worker) for worker in self._workers]
