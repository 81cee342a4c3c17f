"""The judge's process: it runs the references and commands the ranks. No port's code runs here."""

import importlib
import traceback
from collections.abc import Callable
from dataclasses import replace

from conformance.cases import TRANSFORMERS_PORT, Case, PortSpec
from conformance.driving.precision import in_float32, may_be_about_float64, runnable
from conformance.driving.trial import Trial
from conformance.families.memory import require_memory
from conformance.families.subject import EVERY_RULE
from conformance.findings import Failure, Finding, Outcome, Refusal, Skip
from conformance.ranks.cluster import Cluster
from conformance.ranks.launcher import Launcher
from conformance.ranks.pool import RankPool

# A port may patch torch or transformers for good, so no two ports share ranks.
_pools: dict[tuple[PortSpec, int], RankPool] = {}
_IDLE_RANKS = 16


def judge(case: Case, launcher: Launcher | Cluster) -> Outcome:
    used: set[RankPool] = set()

    def pool_for(case: Case) -> RankPool:
        used.add(pool := _pool_for(case, launcher))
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
        if subject.family.skip_reason:
            raise Skip(subject.family.skip_reason)
        if subject.family != EVERY_RULE:
            require_memory(subject, case.mesh.world_size)
            subject = runnable(subject)
        if subject.dtype != case.subject.dtype:
            notes.append("the reference doesn't run in float64, so it was judged in float32")
        trial = Trial(replace(case, subject=subject), pool, pool_for, notes)
        _require_shared_files(trial)
        facts = importlib.import_module(f"conformance.checks.{case.check}").run(trial)
        trial.require_telling_bounds()
    except Failure as failure:
        return Outcome("failed", finding=failure.finding)
    except Refusal as refusal:
        return Outcome("refused", reason=str(refusal))
    except Skip as skip:
        return Outcome("skipped", reason=str(skip))
    except Exception as error:
        traceback.print_exc()
        message = f"the reference could not be built or run: {type(error).__name__}: {error}"
        return Outcome("failed", finding=Finding("crash", "the reference", (), message))
    return Outcome("passed", facts=facts, notes=list(dict.fromkeys(trial.notes)))


def _require_shared_files(trial: Trial) -> None:
    loads_files = "from_checkpoint" in trial.hooks or trial.case.port.target == TRANSFORMERS_PORT
    if (loads_files or trial.case.check == "checkpoint") and not trial.pool.shares_files:
        raise Skip("the nodes share no temporary folder; set TMPDIR to one that they all mount")


def _pool_for(case: Case, launcher: Launcher | Cluster) -> RankPool:
    key = (case.port, case.mesh.world_size)
    pool = _pools.pop(key, None) or RankPool(launcher, case.mesh.world_size, case.timeout)
    while sum(idle.world_size for idle in _pools.values()) > _IDLE_RANKS:
        _pools.pop(next(iter(_pools))).close()
    _pools[key] = pool
    return pool
