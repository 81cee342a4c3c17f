"""A run that is saved after one step and resumed in a newly built port ends where the reference's does."""

from conformance.checks import step
from conformance.driving.trial import Trial
from conformance.findings import Skip


def run(trial: Trial) -> None:
    if not {"save", "load"} <= trial.hooks:
        raise Skip("the port has no save and load methods")
    step.run(trial, resume=True)
