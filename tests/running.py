"""Runs the plugin as a user does: pytest in a process of its own."""

import json
import os
import shlex
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tests.warm_server import lend

ROOT = Path(__file__).parents[1]
PYTEST = [sys.executable, "-P", "-m", "pytest"]


@dataclass
class Run:
    code: int
    output: str
    report: dict

    @property
    def cases(self):
        return self.report["cases"]

    def where(self, **fields):
        return [case for case in self.cases if fields.items() <= case.items()]

    def only(self, **fields):
        (case,) = self.where(**fields)
        return case


def environment(**more):
    return {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")} | more


def run_pytest(arguments, *more, cwd=ROOT, report=True, cold=False, **variables):
    """With `cold`, `variables`, workers or coverage, the run starts its own server, as a user's does."""
    with tempfile.TemporaryDirectory() as folder:
        command = [*PYTEST, *shlex.split(arguments), *map(str, more), *[f"--hp-report={folder}"] * report]
        if cwd == ROOT:
            command += ["-p", "no:cacheprovider"]
        is_cold = cold or variables or any(word.startswith(("-n", "--hp-cov")) for word in command)
        how = {"env": environment(**variables)} if is_cold else lend(environment())
        ended = subprocess.run(command, cwd=cwd, capture_output=True, text=True, **how)
        written = Path(folder, "report.json")
        contents = json.loads(written.read_text()) if written.exists() else {}
    return Run(ended.returncode, ended.stdout + ended.stderr, contents)


def port(name):
    """The spec of a port in fixtures/ports, from `file:Name`."""
    file, _, name = name.partition(":")
    return f"{ROOT}/fixtures/ports/{file}.py:{name}"


def with_ports(*names):
    return [f"--hp-port={port(name)}" for name in names]
