"""The judge's process: it runs the references and commands the ranks. No port's code runs here."""

import importlib
import traceback
from collections.abc import Callable
from dataclasses import replace

from conformance.families.memory import machine_memory, require_memory
from conformance.families.size import weights_within
from conformance.families.subject import EVERY_RULE
from conformance.findings import Failure, Finding, Outcome, Refusal, Skip
from conformance.judge.trial import Trial
from conformance.plan.cases import TRANSFORMERS_PORT, Case, PortSpec
from conformance.ranks import own_time
from conformance.ranks.cluster import Cluster
from conformance.ranks.launcher import Launcher
from conformance.ranks.pool import RankPool
from conformance.ranks.quota import Quota
from conformance.reference.precision import in_float32, may_be_about_float64, runnable

# A port may patch torch or transformers for good, so no two ports share ranks.
_pools: dict[tuple[PortSpec, int, float, Quota], RankPool] = {}
_IDLE_RANKS = 16


def judge(case: Case, launcher: Launcher | Cluster) -> Outcome:
    subject, limits = case.subject, case.limits
    try:
        if subject.family.skip_reason:
            raise Skip(subject.family.skip_reason)
        weights = 0
        if subject.family != EVERY_RULE:
            with own_time.limit(limits.seconds_for_reference(case.timeout)):
                weights = weights_within(subject, limits.modules)
                require_memory(subject, case.mesh.world_size)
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
    outcome = _run(case, pool, pool_for)
    if case.subject.dtype == "float64" and may_be_about_float64(outcome.finding):
        pool.close()
        outcome = _run(replace(case, subject=in_float32(case.subject)), pool, pool_for)
        outcome.notes.append("the port doesn't run in float64, so it was judged in float32")
    for each in used:
        if outcome.status == "failed" or case.subject.checkpoint or each not in _pools.values():
            each.close()
        outcome.output += each.new_output()
    return outcome


def _run(case: Case, pool: RankPool, pool_for: Callable[[Case], RankPool]) -> Outcome:
    notes, subject = [], case.subject
    try:
        if subject.family != EVERY_RULE:
            subject = runnable(subject)
        if subject.dtype != case.subject.dtype:
            notes.append("the reference doesn't run in float64, so it was judged in float32")
        trial = Trial(replace(case, subject=subject), pool, pool_for, notes)
        _require_shared_files(trial)
        facts = importlib.import_module(f"conformance.checks.{case.check}").run(trial)
        trial.require_telling_bounds()
    except Exception as error:
        return _outcome_of(error)
    return Outcome("passed", facts=facts, notes=list(dict.fromkeys(trial.notes)))


def _outcome_of(error: Exception) -> Outcome:
    if isinstance(error, Failure):
        return Outcome("failed", finding=error.finding)
    if isinstance(error, Refusal | Skip):
        return Outcome("refused" if isinstance(error, Refusal) else "skipped", reason=str(error))
    traceback.print_exception(error)
    message = f"the reference could not be built or run: {type(error).__name__}: {error}"
    return Outcome("failed", finding=Finding("crash", "the reference", (), message))


def _require_shared_files(trial: Trial) -> None:
    loads_files = "from_checkpoint" in trial.hooks or trial.case.port.target == TRANSFORMERS_PORT
    if (loads_files or trial.case.check == "checkpoint") and not trial.pool.shares_files:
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
