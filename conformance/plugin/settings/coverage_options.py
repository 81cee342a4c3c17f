"""Reads the --hp-cov options. coverage.py is imported only when they are given."""

import importlib.util
import re
from importlib.machinery import PathFinder
from pathlib import Path

from conformance.plugin import options
from conformance.plugin.settings.request import Request
from conformance.ports.built_in import LIBRARY_PORT
from conformance.report.coverage_table import CoveragePlan, read_lines


def read_coverage_plan(request: Request) -> CoveragePlan | None:
    if (folder := request.value(options.COV)) is None:
        for option in (options.COV_SOURCE, options.COV_UNIT, options.COV_FLOORS):
            if option in request.typed:
                raise option.error(request.typed[option][-1], f"it needs {options.COV.flag} DIR")
        return None
    if not importlib.util.find_spec("coverage"):
        raise options.COV.error(folder, "it needs coverage.py; pip install 'coverage>=7.13'")
    names = request.names(options.COV_SOURCE) or [LIBRARY_PORT]
    unit = request.value(options.COV_UNIT)
    plan = CoveragePlan(
        request.path(options.COV, folder),
        {name.rstrip("/"): _source(request, name) for name in names},
        request.path(options.COV_UNIT, unit) if unit else None,
        dict(map(_floor, request.names(options.COV_FLOORS))),
    )
    if unit and (problem := _unit_data_problem(plan, request.path(options.COV_UNIT, unit))):
        raise options.COV_UNIT.error(unit, problem)
    return plan


def _source(request: Request, name: str) -> Path:
    """An installed package is looked up first, since that is the copy which the ranks import."""
    path = request.path(options.COV_SOURCE, name)
    if name.isidentifier():
        spec = importlib.util.find_spec(name) or PathFinder.find_spec(name, [str(request.folder)])
        if spec and spec.origin:
            origin = Path(spec.origin).resolve()
            path = origin.parent if spec.submodule_search_locations else origin
    if not (path.suffix == ".py" and path.is_file()) and not (name and any(path.rglob("*.py"))):
        raise options.COV_SOURCE.error(name, "it is no package, and no folder or file of Python source")
    return path


def _floor(text: str) -> tuple[str, float]:
    found = re.fullmatch(r"(package|module)=(\d+(?:\.\d+)?)", text)
    if not found or float(found[2]) > 100:
        raise options.COV_FLOORS.error(text, "write percentages like package=90,module=80")
    return found[1], float(found[2])


def _unit_data_problem(plan: CoveragePlan, data_file: Path) -> str | None:
    if not data_file.is_file():
        return "there is no such file"
    try:
        measured = read_lines([data_file], data_file.parent)
    except ValueError as error:
        return f"it is no data file of coverage.py: {error}"
    if not any(str(path) in measured for path in plan.files()):
        return f"it has no file of {', '.join(map(str, plan.sources.values()))}"
    for path in plan.files():
        if path.stat().st_mtime > data_file.stat().st_mtime:  # its line numbers would be another text's
            return f"{path} has changed since it was measured; run the unit tests again"
    return None
