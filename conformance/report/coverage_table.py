"""Coverage by module and package: of the conformance run, of the unit tests, and of both together."""

import atexit
import contextlib
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Lines = dict[str, set[int]]
_RUNS = ("conformance", "unit", "both")


@dataclass(frozen=True)
class CoveragePlan:
    """`sources` has each package's folder. `floors` are percentages, for "package" and "module"."""

    folder: Path
    sources: Mapping[str, Path]
    unit_data: Path | None
    floors: Mapping[str, float]

    def modules(self, package: str) -> dict[str, Path]:
        source = self.sources[package]
        if source.is_file():
            return {package: source}
        return {
            f"{package}/{path.relative_to(source)}": path.resolve() for path in sorted(source.rglob("*.py"))
        }

    def files(self) -> list[Path]:
        return [path for package in self.sources for path in self.modules(package).values()]


def read_lines(data_files: Iterable[Path], base: Path) -> Lines:
    """`base` is where relative names start. Raises ValueError for a file that is not coverage.py's."""
    import coverage

    lines: Lines = {}
    for path in data_files:
        try:
            with contextlib.closing(coverage.CoverageData(str(path))) as data:
                data.read()
                for name in data.measured_files():
                    lines.setdefault(name, set()).update(data.lines(name) or ())
        except coverage.CoverageException as error:
            raise ValueError(str(error)) from None
    return merged({str((base / name).resolve()): ran} for name, ran in lines.items())


def merged(parts: Iterable[Lines]) -> Lines:
    lines: Lines = {}
    for name, ran in (item for part in parts for item in part.items()):
        lines.setdefault(name, set()).update(ran)
    return lines


def write_coverage(plan: CoveragePlan, in_run: Lines) -> dict[str, Any]:
    """Writes coverage.py's HTML and XML of both together, and returns the tables for report.json."""
    import coverage
    from coverage.python import PythonFileReporter

    runs = {"conformance": in_run}
    if plan.unit_data:
        runs["unit"] = read_lines([plan.unit_data], plan.unit_data.parent)
    runs["both"] = merged(runs.values())
    files = [str(path) for path in plan.files()]
    # A new Coverage stops an outer run that follows subprocesses from saving this one's lines at exit.
    if outer := getattr(coverage.process_startup, "coverage", None):
        atexit.register(outer.save)
    # A project's own settings, such as `omit`, must not take a module from under its floor unseen.
    measured = coverage.Coverage(data_file=None, config_file=False)
    measured.get_data().add_lines({file: runs["both"].get(file, set()) for file in files})
    counts: dict[str, Counter[str]] = {}
    try:
        for file in files:
            source = PythonFileReporter(file, measured)
            statements = source.lines()
            ran = {run: statements & source.translate_lines(own.get(file, ())) for run, own in runs.items()}
            counts[file] = Counter(statements=len(statements), **{run: len(ran[run]) for run in runs})
        measured.html_report(files, directory=str(plan.folder / "html"), skip_empty=True)
        measured.xml_report(files, outfile=str(plan.folder / "coverage.xml"))
    except coverage.CoverageException as error:
        raise ValueError(str(error)) from None
    return _tables(plan, counts)


def _tables(plan: CoveragePlan, counts: dict[str, Counter[str]]) -> dict[str, Any]:
    tables: dict[str, Any] = {"packages": [], "modules": []}
    for package in plan.sources:
        totals: Counter[str] = Counter()
        for name, path in plan.modules(package).items():
            if (own := counts.get(str(path))) and own["statements"]:
                totals.update(own)
                tables["modules"].append(_row(name, own, plan.floors.get("module")))
        if totals:
            tables["packages"].append(_row(package, totals, plan.floors.get("package")))
    return tables


def _row(name: str, counts: dict[str, int], floor: float | None) -> dict[str, Any]:
    total = counts["statements"]
    # Rounded down, so that nothing under its floor is shown as on it.
    shares = {run: math.floor(1000 * counts[run] / total) / 10 if run in counts else None for run in _RUNS}
    is_under = floor is not None and 100 * counts["both"] < floor * total
    return {"name": name, "statements": total, **shares, "floor": floor, "under_floor": is_under}


def coverage_lines(tables: dict[str, Any]) -> list[str]:
    rows = tables["modules"] + tables["packages"]
    width = max((len(row["name"]) for row in rows), default=0)
    lines = [f"{'coverage':{width}}  statements  conformance  unit tests    both"]
    for row in rows:
        run, unit, both = ("-" if row[key] is None else f"{row[key]:.1f}%" for key in _RUNS)
        lines.append(f"{row['name']:{width}}  {row['statements']:10}  {run:>11}  {unit:>10}  {both:>6}")
    return lines


def under_floors(tables: dict[str, Any]) -> list[str]:
    return [
        f"the {kind} {row['name']} is {row['both']:.1f}% covered, under its floor of {row['floor']:g}%"
        for kind in ("package", "module")
        for row in tables[f"{kind}s"]
        if row["under_floor"]
    ]
