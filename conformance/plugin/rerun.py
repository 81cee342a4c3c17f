"""The command that repeats one case. Node ids outside the root folder can't be pasted back."""

import shlex

import pytest

from conformance.cases import Case
from conformance.plugin import options


def rerun_line(config: pytest.Config, case: Case) -> str:
    """For the folder in which pytest was started, where the same ini file applies."""
    subject = case.subject
    words = ["pytest"] if subject.checkpoint else ["pytest", "--hp-family", subject.family.name]
    words += ["--hp-variant", subject.variant.name, "--hp-mesh", str(case.mesh), "--hp-check", case.check]
    if options.PORT.values(config):
        # A path from the ini file starts elsewhere, so it goes in full.
        words += [
            "--hp-port",
            case.port.as_typed if config.getoption(options.PORT.flag) else case.port.target,
        ]
    for option in (
        options.MODEL,
        options.RECIPE,
        options.CONFIG,
        options.DTYPE,
        options.SEED,
        options.TIMEOUT,
        options.RULES,
        options.SNAPSHOTS,
    ):
        words += [word for value in config.getoption(option.flag) or () for word in (option.flag, value)]
    if config.getoption("--hp-strict"):
        words.append("--hp-strict")
    return shlex.join(words)
