"""Makes the support table from real runs.

python reports/support.py probe --hp-report reports/probe
python reports/support.py table reports/probe/report.json > reports/support.md
python reports/support.py sweep
python reports/support.py types > reports/support-types.md

`table` adds the reports' cases to the passing list's. `sweep` takes all causal-LM types, a part in each run;
run it until it exits with 0. It keeps what it has found, so other options need another --folder.
"""

import json
import sys
from collections import Counter, defaultdict
from pathlib import Path

import pytest
import sweep

from conformance.baselines.passing import read_ids
from conformance.families.catalogue import FAMILIES
from conformance.plan.meshes import Mesh, parse_mesh

_PASSING = Path(__file__).parents[1] / "fixtures/passing.txt"
_PROBED = ("tp=2", "tp=4", "tp=2,sp=1", "cp=2", "cp=3", "pp=2", "pp=3", "dp=2", "fsdp=2", "ep=2")

_HEAD = """# What the library has been run on

Made by [support.py](support.py) from real runs. A cell counts the cases that passed, one for each model and
[check](../docs/checks.md); `-` was not run. A lone 1 is only a build with all its weights."""


def probe(arguments: list[str]) -> int:
    """The default meshes leave out what a family can't run. This asks for it, to record the refusals."""
    meshes = [f"--hp-mesh={mesh}" for mesh in _PROBED]
    families = f"--hp-family={','.join(FAMILIES)}"
    return pytest.main([families, "--hp-variant=base", "--hp-check=inventory", *meshes, *arguments])


def table(paths: list[str]) -> str:
    cases = {case_id: {"status": "passed", "reason": None} for case_id in read_ids(_PASSING)}
    for path in paths:
        report = json.loads(Path(path).read_bytes())
        cases |= {case["id"]: case for case in report["cases"] if case["port"] == "hyper_parallel"}
    cells: dict[tuple[str, Mesh], list[dict]] = defaultdict(list)
    for case_id, case in sorted(cases.items()):
        family, _, mesh, _ = case_id.split("-")
        if family in FAMILIES:
            cells[family, parse_mesh(mesh)].append(case)
    probed, reasons = list(map(parse_mesh, _PROBED)), {}
    further = {
        name: " ".join(f"`{mesh}`" for family, mesh in cells if family == name and mesh not in probed)
        for name in FAMILIES
    }
    rows = {
        name: [*(_cell(cells[name, mesh], reasons) for mesh in probed), further[name]] for name in FAMILIES
    }
    numbered = "\n".join(f"{number}. {reason}" for reason, number in reasons.items())
    titles = ["Family", *(f"`{mesh}`" for mesh in _PROBED), "Also passes on"]
    lines = [[f"`{name}`", *cells] for name, cells in rows.items()]
    return "\n\n".join([_HEAD, sweep.markdown(titles, lines), numbered])


def _cell(cases: list[dict], reasons: dict[str, int]) -> str:
    counts: Counter[str] = Counter()
    for case in cases:
        label = "" if case["status"] == "passed" else f" {case['status']}"
        if case["reason"]:
            label += f" ({reasons.setdefault(case['reason'], len(reasons) + 1)})"
        counts[label] += 1
    return ", ".join(f"{count}{label}" for label, count in sorted(counts.items())) or "-"


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["probe", *arguments]:
            sys.exit(probe(arguments))
        case ["table", *paths] if paths:
            print(table(paths))
        case ["sweep" | "types" as command, *arguments]:
            sys.exit(sweep.main(command, arguments))
        case _:
            sys.exit(__doc__)
