"""The comparison as one call, for a test of the user's own."""

import atexit
import functools
import json
import os
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import pytest

from conformance.families.registry import Family, as_data, registered_families
from conformance.importing import target_of
from conformance.judge.process import JudgeProcess
from conformance.plan.narrowing import Narrower
from conformance.plugin import options
from conformance.plugin.rerun import rerun_line
from conformance.plugin.settings.reading import read_settings
from conformance.plugin.settings.request import Request
from conformance.report.records import case_record, failure_text
from conformance.report.shrinkage import shrinkage_lines, shrinkage_record


def assert_conforms(
    port: str | Callable[..., Any],
    family: str | Family | None = None,
    *,
    shrink: str | os.PathLike[str] | None = None,
    trust_remote_code: bool = False,
    mesh: str | Iterable[str] = (),
    checks: str | Iterable[str] = (),
    variants: str | Iterable[str] = (),
    config: Mapping[str, Any] | None = None,
    dtype: str = "float64",
    seed: int = 0,
    timeout: float = 60,
    reference_timeout: float | None = None,
    max_modules: int | None = None,
    rank_memory: float | None = None,
    rank_output: float | None = None,
) -> list[dict[str, Any]]:
    """Judges `port` as `pytest --hp-family` does, and returns the cases in the form of report.json.

    `port` is a spec, or a function or `Port` class at the top level of a file. `shrink` takes the place of
    `family`, as `--hp-shrink` does. Raises AssertionError at the first case that fails, or if none passes,
    and ValueError for a bad argument.
    """
    __tracebackhide__ = True
    if family is None and shrink is None:
        raise ValueError("say what to judge, with family or shrink")
    own = [] if family is None or isinstance(family, str) else [as_data(family)]
    typed = {
        options.PORT: [port if isinstance(port, str) else target_of(port)],
        options.MESH: _as_list(mesh),
        options.CHECK: _as_list(checks),
        options.VARIANT: _as_list(variants),
        options.CONFIG: [f"{key}={json.dumps(value)}" for key, value in (config or {}).items()],
        options.DTYPE: [dtype],
        options.SEED: [str(seed)],
        options.TIMEOUT: [str(timeout)],
    }
    if family is not None:
        typed[options.FAMILY] = [family if isinstance(family, str) else family.name]
    if shrink is not None:
        typed[options.SHRINK] = [os.fspath(shrink)]
    limits = zip(options.LIMITS, (reference_timeout, max_modules, rank_memory, rank_output), strict=True)
    typed |= {option: [str(limit)] for option, limit in limits if limit is not None}
    request = Request(typed, Path.cwd(), registered_families([]) + own, trusts_remote_code=trust_remote_code)
    try:
        settings = read_settings(request, _judge())
        cases = settings.cases()
    except pytest.UsageError as error:
        raise ValueError(str(error).replace(options.TRUST_REMOTE_CODE, "trust_remote_code=True")) from None
    for line in shrinkage_lines(shrinkage_record(settings.families, settings.model_as_typed)):
        print(line)
    records, narrower = [], Narrower(_judge().judge, is_known=lambda case, where: False)
    for case in cases:
        started = time.monotonic()
        for result in narrower.results(case):
            outcome = result.explained
            # The command line knows no family that was only passed here.
            rerun = "" if own else rerun_line(request, result.narrowed, outcome.earlier_checks)
            print(outcome.output, end="")
            if outcome.finding:
                raise AssertionError(failure_text(case, outcome.finding, rerun))
            records.append(case_record(result.judged, outcome, time.monotonic() - started, rerun))
            started = time.monotonic()
    if not any(record["status"] == "passed" for record in records):
        raise AssertionError(
            f"no case was judged; the first was {records[0]['status']}: {records[0]['reason']}"
        )
    return records


def _as_list(names: str | Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


@functools.cache
def _judge() -> JudgeProcess:
    """One for the process, so that only the first call pays for importing torch."""
    judge = JudgeProcess()
    atexit.register(judge.close)
    return judge
