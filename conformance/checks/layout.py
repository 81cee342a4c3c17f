"""Layout rules are a port's own, and so is the check of them."""

from typing import Any

from conformance.findings import Skip
from conformance.judge.trial import Trial


def run(trial: Trial) -> Any:
    if "layout" not in trial.port.own_checks:
        raise Skip("layout judges the rules of hyper_parallel, which this port does not use")
    return trial.run_own_check("layout")
