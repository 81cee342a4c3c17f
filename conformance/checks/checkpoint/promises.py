"""What a port says of its checkpoints, beyond that they load."""

from conformance.findings import Failure
from conformance.judge.trial import Trial
from conformance.plan.cases import Case
from conformance.ports.loading import load_port

DETECTS_DAMAGE, SURVIVES_A_KILL, READS_OWN_SHARDS = _PROMISES = (
    "detects_damage",
    "survives_a_kill",
    "reads_own_shards",
)


def made_in(trial: Trial) -> set[str]:
    promises = trial.pool.run(_ask, trial.case)[0]
    if unknown := sorted(promises.difference(_PROMISES)):
        message = f"checkpoint_promises returned {unknown}; the promises are {', '.join(_PROMISES)}"
        raise Failure("structure", "checkpoint_promises", range(trial.pool.world_size), message)
    if READS_OWN_SHARDS in promises and "build_from_folder" not in trial.hooks:
        message = f"the port promises {READS_OWN_SHARDS}, but has no build_from_folder method"
        raise Failure("structure", "checkpoint_promises", range(trial.pool.world_size), message)
    return promises


def _ask(case: Case) -> set[str]:
    return set(load_port(case.port).checkpoint_promises())
