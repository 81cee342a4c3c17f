"""The library's layout rules, each against the unsplit op."""

from typing import Any

from conformance.checks.layout_oracle import judge_rules
from conformance.driving.trial import Trial
from conformance.families.subject import EVERY_RULE
from conformance.findings import Skip

# No family changes the rules, so one passing verdict serves them all.
_verdicts: dict[tuple[Any, ...], Any] = {}


def run(trial: Trial) -> Any:
    if not trial.port_is_library:
        raise Skip("layout judges the rules of hyper_parallel, which this port does not use")
    case = trial.case
    if case.subject.family != EVERY_RULE:
        trial.build_port()  # a mesh that the library refuses must not count as passed
    key = (case.port, case.mesh.world_size, case.subject.seed)
    if key not in _verdicts:
        _verdicts[key] = judge_rules(trial.pool, case.subject.seed)
    return _verdicts[key]
