"""Sends an op's examples to the ranks, and makes a table of the verdicts."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch.distributed as dist
from hypothesis import strategies as st
from hypothesis.errors import Flaky

from conformance.findings import Failure, Finding
from conformance.plan.cases import PortSpec
from conformance.ports.hyper_parallel.drawing import visit_draws
from conformance.ports.hyper_parallel.layout_oracle import on_rank, sampling
from conformance.ports.hyper_parallel.layout_oracle.examples import Example, Observation, Op
from conformance.ports.hyper_parallel.layout_oracle.needless import needless_among
from conformance.ports.hyper_parallel.layout_oracle.verdicts import finding_for, findings_in
from conformance.ranks.pool import RankPool

Result = TypeVar("Result")
# With no example, the ranks hung or died somewhere in the batch.
Wrong = tuple[Example | None, Finding]

DRAWS = 12
# Once an op is known to be wrong, more draws are spent on finding a small example.
_DRAWS_AFTER_A_FAILURE = 150
_TAPES = st.binary(min_size=sampling.TAPE_LENGTH, max_size=sampling.TAPE_LENGTH)
# A rank may import the port first, which is no wait in a collective.
_IMPORT_SECONDS = 120
# Under DTensor's dispatch: the longest wait within one example, and the stalls after which a call is dropped.
_NATIVE_WAIT_SECONDS = 10
_STALLS_OF_A_CALL = 2


@dataclass
class OpReport:
    """By call: what is accepted on one axis, and what is needlessly refused. No seed changes them.

    `dropped` counts examples not run after stalls.
    """

    verdicts: dict[str, str] = field(default_factory=dict)
    needless: dict[str, str] = field(default_factory=dict)
    wrong: list[Wrong] = field(default_factory=list)
    examples: int = 0
    dropped: int = 0

    def in_short(self) -> list[str]:
        """The first wrong example of each sort, and what is wrong with it."""
        firsts: dict[Any, str] = {}
        for example, finding in self.wrong:
            sort = example and (len(example.mesh) > 1, example.with_gradients, finding.kind)
            lines = finding.message.splitlines()
            firsts.setdefault(sort, ": ".join(lines[1:3]).removeprefix("example: ") if example else lines[0])
        return [
            *firsts.values(),
            *[f"{self.dropped} examples were not run after stalls"] * bool(self.dropped),
        ]


class Oracle:
    """`natively`: it judges DTensor's own dispatch, which may communicate and may raise."""

    def __init__(self, pool: RankPool, port: PortSpec, seed: int, natively: bool = False, draws: int = DRAWS):
        self._pool, self._port, self._seed, self._natively, self._draws = pool, port, seed, natively, draws
        self._stalls: Counter[str] = Counter()
        self._dropped = 0
        self.ops, self.unjudged = self._prepare_ranks()

    def judge(self, op: Op) -> OpReport:
        self._stalls.clear()
        self._dropped = 0
        tapes: list[bytes] = []
        visit_draws(_TAPES, self._draws, f"{op.name} {self._seed}", tapes.append)
        try:
            fixed = self._where_known(op, sampling.fixed_examples, op, self._pool.world_size)
            examples = fixed + self._drawn(op, tapes)
            report = OpReport(examples=len(examples))
            plain, tracked = self._run_both_ways(op, examples, report.wrong)
            self._tabulate(op, examples, plain, tracked, report)
            report.dropped = self._dropped
        except Failure as failure:  # the ranks hung or died, and the pool starts new ones
            self._prepare_ranks()
            lost = failure.finding
            return OpReport(
                wrong=[(None, replace(lost, where=op.name, message=f"in {op.name}: {lost.message}"))]
            )
        return report

    def smallest_finding(self, op: Op, report: OpReport) -> Finding:
        """The draws go out one by one, for Hypothesis to shrink."""
        first_finding = report.wrong[0][1]
        tried: dict[str, list[Wrong]] = {}

        def judge_one(tape: bytes) -> None:
            try:
                (example,) = self._drawn(op, [tape])
                if str(example) not in tried:
                    self._run_both_ways(op, [example], tried.setdefault(str(example), []))
            except Failure:
                raise _RanksLost from None
            if _lost_ranks(tried[str(example)]):
                raise _RanksLost
            if tried[str(example)]:
                raise _Found(tried[str(example)][0][1])

        # After a hang or a dead rank, each try would cost a new pool.
        with contextlib.suppress(Flaky, _RanksLost):
            for count in (self._draws, _DRAWS_AFTER_A_FAILURE) if not _lost_ranks(report.wrong) else ():
                try:
                    visit_draws(_TAPES, count, f"{op.name} {self._seed}", judge_one)
                except _Found as found:
                    return found.args[0]
        return first_finding

    def _prepare_ranks(self) -> tuple[list[Op], list[str]]:
        return self._pool.run(on_rank.prepare, self._port, timeout=max(self._pool.timeout, _IMPORT_SECONDS))[
            0
        ]

    def _drawn(self, op: Op, tapes: Sequence[bytes]) -> list[Example]:
        return self._where_known(op, sampling.drawn_examples, op, self._pool.world_size, tapes, self._seed)

    def _run_both_ways(
        self, op: Op, examples: Sequence[Example], wrong: list[Wrong]
    ) -> tuple[list[Observation], dict[int, Observation]]:
        """Without gradients and, by number where that is accepted and right, with them."""
        plain = self._run(op, examples, wrong)
        failed = {id(example) for example, _ in wrong}
        for example, seen in zip(examples, plain, strict=True):
            if id(example) not in failed and _may_leave_a_nan_pending(example, seen):
                self._run_for_values(op, replace(example, then_reduced=True), wrong)
        again = {
            number: replace(
                example, with_gradients=True, required=example.required and not _has_extreme(seen)
            )
            for number, (example, seen) in enumerate(zip(examples, plain, strict=True))
            if seen.tensors and id(example) not in failed and _is_differentiable(example, seen)
        }
        return plain, dict(zip(again, self._run(op, list(again.values()), wrong), strict=True))

    def _run(self, op: Op, examples: Sequence[Example], wrong: list[Wrong]) -> list[Observation]:
        """Returns what rank 0 saw of each example."""
        if self._natively:
            return [self._run_for_values(op, example, wrong) for example in examples]
        if not examples:
            return []
        by_rank = self._pool.run(on_rank.observe, examples, False)
        # The pool empties the journals before each call, and they hold every collective, send and receive.
        calls = {rank: journal[0] for rank, journal in enumerate(self._pool.journals()) if journal}
        if calls:
            known = len(wrong)
            for example in examples if len(examples) > 1 else ():  # to learn which one it was
                self._run(op, [example], wrong)
            if len(wrong) == known:
                which = "" if len(examples) == 1 else ", once, in this or a later example"
                problem = f"the rule communicates{which}: {calls[min(calls)]}"
                wrong.append((examples[0], finding_for(examples[0], ("structure", list(calls), problem))))
            return by_rank[0]
        return self._compare(op, examples, by_rank, wrong)

    def _compare(
        self, op: Op, examples: Sequence[Example], by_rank: list[list[Observation]], wrong: list[Wrong]
    ) -> list[Observation]:
        findings = self._where_known(op, findings_in, examples, by_rank, self._natively)
        wrong += [(example, finding) for example, finding in zip(examples, findings, strict=True) if finding]
        return by_rank[0]

    def _run_for_values(self, op: Op, example: Example, wrong: list[Wrong]) -> Observation:
        """It may communicate, so it runs alone: a rank that raised would go on to the next's collectives."""
        if self._stalls[_caption(example)] >= _STALLS_OF_A_CALL:
            self._dropped += 1
            return Observation()
        try:
            patience = min(self._pool.timeout, _NATIVE_WAIT_SECONDS) if self._natively else None
            by_rank = self._pool.run(on_rank.observe, [example], self._natively, timeout=patience)
            return self._compare(op, [example], by_rank, wrong)[0]
        except Failure as failure:
            self._stalls[_caption(example)] += 1
            self._prepare_ranks()
            lost = failure.finding
            wrong.append((example, finding_for(example, (lost.kind, lost.ranks or (0,), lost.message))))
            return Observation()

    def _tabulate(
        self,
        op: Op,
        examples: Sequence[Example],
        plain: Sequence[Observation],
        tracked: dict[int, Observation],
        report: OpReport,
    ) -> None:
        accepted, needless, refused = defaultdict(list), defaultdict(list), []
        for number, (example, seen) in enumerate(zip(examples, plain, strict=True)):
            if example.tabled and seen.tensors:
                outputs = ",".join(dict.fromkeys(str(each.spread) for each in seen.outputs))
                caveat = " (no gradient)" * (number in tracked and not tracked[number].tensors)
                accepted[_caption(example)].append(f"{_inputs(example)} -> {outputs}{caveat}")
            elif example.tabled and not self._natively and not report.wrong:
                refused.append(example)
        for example, is_needless in zip(refused, self._where_known(op, needless_among, refused), strict=True):
            if is_needless:
                needless[_caption(example)].append(_inputs(example))
        report.verdicts = {call: "; ".join(rows) for call, rows in accepted.items()}
        report.needless = {call: "; ".join(rows) for call, rows in needless.items()}

    def _where_known(self, op: Op, function: Callable[..., Result], *args: Any) -> Result:
        """No port's code runs in the judge's process, so the first rank stands in for a port's own op."""
        return self._pool.run(_on_first_rank, function, *args)[0] if op.is_own else function(*args)


class _Found(Exception):
    pass


class _RanksLost(BaseException):
    """Hypothesis would take an Exception for a failure to shrink."""


def _on_first_rank(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args) if dist.get_rank() == 0 else None


def _lost_ranks(wrong: Sequence[Wrong]) -> bool:
    return any(example is None or finding.kind in ("hang", "crash") for example, finding in wrong)


def _is_differentiable(example: Example, seen: Observation) -> bool:
    return example.sample.has_gradients and any("float" in held.dtype for held in seen.tensors.values())


def _has_extreme(seen: Observation) -> bool:
    """The gradient of a max or min goes to whichever rank holds it, and no rank knows that alone."""
    return any({"max", "min"} & set(held.spread.places) for held in seen.tensors.values())


def _may_leave_a_nan_pending(example: Example, seen: Observation) -> bool:
    """The oracle's own max keeps a NaN, and the collective that a user will call may not."""
    return (
        len(example.mesh) == 1
        and any(slot.values in ("special", "lone nan") for slot in example.sample.slots)
        and not any(isinstance(spread.places[0], str) for spread in example.spreads)
        and _has_extreme(seen)
    )


def _caption(example: Example) -> str:
    return example.sample.describe(example.form, example.sample.slots)


def _inputs(example: Example) -> str:
    return ",".join(map(str, example.spreads))
