"""The judge's process: it runs the references and commands the ranks. No port's code runs here."""

import importlib
import traceback

from conformance.cases import Case, PortSpec
from conformance.driving.trial import Trial
from conformance.families.memory import require_memory
from conformance.families.subject import EVERY_RULE
from conformance.findings import Failure, Finding, Outcome, Refusal, Skip
from conformance.ranks.launcher import Launcher
from conformance.ranks.pool import RankPool

# A port may patch torch or transformers for good, so no two ports share ranks.
_pools: dict[tuple[PortSpec, int], RankPool] = {}
_IDLE_RANKS = 16


def judge(case: Case, launcher: Launcher) -> Outcome:
    pool = _pool_for(case, launcher)
    outcome = _run(case, pool)
    if outcome.status == "failed" or case.subject.checkpoint:
        pool.close()
    outcome.output = pool.new_output()
    return outcome


def _run(case: Case, pool: RankPool) -> Outcome:
    try:
        if case.subject.family != EVERY_RULE:
            require_memory(case.subject, case.mesh.world_size)
        trial = Trial(case, pool)
        facts = importlib.import_module(f"conformance.checks.{case.check}").run(trial)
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


def _pool_for(case: Case, launcher: Launcher) -> RankPool:
    key = (case.port, case.mesh.world_size)
    pool = _pools.pop(key, None) or RankPool(launcher, case.mesh.world_size, case.timeout)
    while sum(idle.world_size for idle in _pools.values()) > _IDLE_RANKS:
        _pools.pop(next(iter(_pools))).close()
    _pools[key] = pool
    return pool
