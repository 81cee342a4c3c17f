"""The judge's process: it runs the references and commands the ranks. No port's code runs here."""

import importlib
import traceback
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from conformance.families.memory import machine_memory, require_memory
from conformance.families.size import weights_within
from conformance.families.subject import EVERY_RULE
from conformance.families.usage import FLOAT32
from conformance.findings import THE_REFERENCE, Failure, Finding, Outcome, RankRaised, Refusal, Skip
from conformance.judge import declining
from conformance.judge.added_weights import NoisyReplicas
from conformance.judge.trial import Trial
from conformance.plan.cases import Case, PortSpec
from conformance.ports.declaration import EITHER_SEEDING
from conformance.ranks import own_time
from conformance.ranks.cluster import Cluster
from conformance.ranks.launcher import Launcher
from conformance.ranks.pool import RankPool
from conformance.ranks.quota import Quota
from conformance.reference.precision import in_float32, runnable
from conformance.worker import on_rank

# A port may patch torch or transformers for good, so no two ports share ranks.
_pools: dict[tuple[PortSpec, int, float, Quota], RankPool] = {}
_IDLE_RANKS = 16
# Where each port has been seen to fail in float64 alone, twice in a row.
_float64_failures: set[tuple[PortSpec, tuple[str, str] | None]] = set()


def judge(case: Case, launcher: Launcher | Cluster) -> Outcome:
    subject, limits = case.subject, case.limits
    try:
        if subject.family.skip_reason:
            raise Skip(subject.family.skip_reason)
        weights = 0
        if subject.family != EVERY_RULE:
            with own_time.limit(limits.seconds_for_reference(case.timeout)):
                weights = weights_within(subject, limits.modules)
                require_memory(subject, case.mesh.world_size, case.check)
    except Exception as error:
        return _outcome_of(error)
    with own_time.limit(limits.seconds_for_reference(case.timeout, weights)):
        return _judge(case, launcher, weights)


def _judge(case: Case, launcher: Launcher | Cluster, weights: int) -> Outcome:
    used: set[RankPool] = set()

    def pool_for(case: Case) -> RankPool:
        used.add(pool := _pool_for(case, launcher, weights))
        return pool

    pool = pool_for(case)
    outcome, may_be_the_dtype = _run(case, pool, pool_for)
    if may_be_the_dtype:
        outcome = _again_in_float32(case, outcome, pool, pool_for)
    for each in used:
        if outcome.status == "failed" or case.subject.checkpoint or each not in _pools.values():
            each.close()
        outcome.output += each.new_output()
    return outcome


def _again_in_float32(
    case: Case, first: Outcome, pool: RankPool, pool_for: Callable[[Case], RankPool]
) -> Outcome:
    """In float64 eager attention gives NaN, and float32 constants raise. A real fault comes again."""

    def with_its_output(outcome: Outcome) -> Outcome:
        pool.close()
        return replace(outcome, output=pool.new_output())

    first, failure = with_its_output(first), (case.port, _place_of(first))
    narrow, _ = _run(replace(case, subject=in_float32(case.subject)), pool, pool_for)
    if _place_of(narrow) == _place_of(first):
        with_its_output(narrow)
        return first
    if narrow.finding is None and (first.earlier_checks or failure not in _float64_failures):
        again = with_its_output(_run(case, pool, pool_for)[0])
        if _place_of(again) != _place_of(first):  # it fails now and then, or only after other checks
            return first
        _float64_failures.add(failure)
    narrow.notes.append("the port doesn't run in float64, so it was judged in float32")
    return narrow


def _place_of(outcome: Outcome) -> tuple[str, str] | None:
    return (outcome.finding.kind, outcome.finding.where) if outcome.finding else None


def _run(case: Case, pool: RankPool, pool_for: Callable[[Case], RankPool]) -> tuple[Outcome, bool]:
    """And whether float64 may be why it failed."""
    notes: list[str] = []
    subject, trial = case.subject, None
    try:
        trial = Trial(case, pool, pool_for, notes)
        subject = asked = declining.subject_for(case, trial.port.declared, notes)
        if subject.family != EVERY_RULE:
            subject = runnable(subject)
        if subject.dtype != asked.dtype and not subject.has(FLOAT32):
            notes.append("the reference doesn't run in float64, so it was judged in float32")
        trial.case = replace(case, subject=subject)
        _require_shared_files(trial)
        check = importlib.import_module(f"conformance.checks.{case.check}")
        facts = _under_a_seeding_that_suits(trial, check.run)
        trial.require_telling_bounds()
        # A fault may lie in a port's first call, so on other models each check has a port of its own.
        if subject.variant.merges and getattr(check, "LEAVES_THE_PORT_UNCHANGED", False):
            pool.run(on_rank.offer, True)
    except Exception as error:
        outcome = replace(_outcome_of(error), earlier_checks=trial.earlier_checks if trial else ())
        outcome.is_refused_by_the_port = isinstance(error, Refusal)
        is_suspect = trial and (isinstance(error, RankRaised) or trial.saw_non_finite)
        return outcome, bool(is_suspect and isinstance(error, Failure) and subject.dtype == "float64")
    return Outcome(
        "passed",
        facts=facts,
        notes=list(dict.fromkeys(trial.notes)),
        unreached=trial.unreached,
        declined=declining.listed(case, trial.port.declared),
    ), False


def _under_a_seeding_that_suits(trial: Trial, check: Callable[[Trial], Any]) -> Any:
    try:
        return check(trial)
    except NoisyReplicas:
        if EITHER_SEEDING in trial.offers:
            raise
    trial.case = replace(trial.case, shares_a_seed=True)
    trial.notes.append("the dropout that the port adds is right only with one seed on all ranks")
    return check(trial)


def _outcome_of(error: Exception) -> Outcome:
    if isinstance(error, Failure):
        return Outcome("failed", finding=error.finding)
    if isinstance(error, Refusal | Skip):
        return Outcome("refused" if isinstance(error, Refusal) else "skipped", reason=str(error))
    traceback.print_exception(error)
    message = f"the reference could not be built or run: {type(error).__name__}: {error}"
    return Outcome("failed", finding=Finding("crash", THE_REFERENCE, (), message))


def _require_shared_files(trial: Trial) -> None:
    if (trial.port.needs_shared_files or trial.case.check == "checkpoint") and not trial.pool.shares_files:
        raise Skip("the nodes share no temporary folder; set TMPDIR to one that they all mount")


def _pool_for(case: Case, launcher: Launcher | Cluster, weights: int) -> RankPool:
    ranks = case.mesh.world_size
    on_a_node = min(ranks, launcher.world_size // launcher.nodes) if isinstance(launcher, Cluster) else ranks
    memory = case.limits.memory_for_rank(weights, machine_memory() // on_a_node)
    quota = Quota(memory, case.limits.output_bytes)
    key = (case.port, ranks, case.timeout, quota)
    pool = _pools.pop(key, None) or RankPool(launcher, ranks, case.timeout, quota)
    while sum(idle.world_size for idle in _pools.values()) > _IDLE_RANKS:
        _pools.pop(next(iter(_pools))).close()
    _pools[key] = pool
    return pool
