"""Makes the support table from real runs.

python reports/support.py probe --hp-report reports/probe
python reports/support.py table reports/probe/report.json > reports/support.md

`table` adds the reports' cases to the passing list's. `run FAMILY --hp-level full` is a short stand-in for
that level: one model with the hard conditions together, on every mesh.
"""

import json
import sys
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

import pytest

from conformance.baselines.passing import PassingList
from conformance.families.catalogue import FAMILIES
from conformance.plan.meshes import Mesh, parse_mesh

_PASSING = Path(__file__).parents[1] / "fixtures/passing.txt"
_PROBED = ("tp=2", "tp=4", "tp=2,sp=1", "cp=2", "cp=3", "pp=2", "pp=3", "dp=2", "fsdp=2", "ep=2")

# Nothing divides, and every switch that bears on an axis is on.
_HARD = {
    "num_hidden_layers": 3,
    "tie_word_embeddings": True,
    "vocab_size": 97,
    "intermediate_size": 83,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "hidden_size": 48,
}
_ODD_EXPERTS = {"num_experts": 7, "moe_intermediate_size": 27}

_HEAD = """# What the library has been run on

Made by [support.py](support.py) from real runs. A cell counts the cases that passed, one for each variant and
[check](../docs/checks.md); `-` was not run. A lone 1 is only a build with all its weights."""


def run(family: str, arguments: list[str]) -> int:
    fields = dict(_HARD)
    for variant in FAMILIES[family].variants:
        fields |= _ODD_EXPERTS if variant.name == "num_experts" else {}
        if variant.name == "use_sliding_window":
            fields |= {name: json.loads(text) for name, text in variant.fields}
    config = [f"--hp-config={name}={json.dumps(value)}" for name, value in fields.items()]
    return pytest.main([f"--hp-family={family}", "--hp-variant=sequence_length", *config, *arguments])


def probe(arguments: list[str]) -> int:
    """The default meshes leave out what a family can't run. This asks for it, to record the refusals."""
    meshes = [f"--hp-mesh={mesh}" for mesh in _PROBED]
    families = f"--hp-family={','.join(FAMILIES)}"
    return pytest.main([families, "--hp-variant=base", "--hp-check=inventory", *meshes, *arguments])


def table(paths: list[str]) -> str:
    cases = {case_id: {"status": "passed", "reason": None} for case_id in PassingList.read(_PASSING).ids}
    for path in paths:
        report = json.loads(Path(path).read_bytes())
        cases |= {case["id"]: case for case in report["cases"] if case["port"] == "hyper_parallel"}
    cells: dict[tuple[str, Mesh], list[dict]] = defaultdict(list)
    for case_id, case in sorted(cases.items()):
        family, _, mesh, _ = case_id.split("-")
        if family in FAMILIES:
            cells[family, parse_mesh(mesh)].append(case)
    meshes = sorted(
        {mesh for _, mesh in cells}, key=lambda mesh: (len(mesh.axes), mesh.world_size, str(mesh))
    )
    further = [mesh for mesh in meshes if mesh not in map(parse_mesh, _PROBED)]
    families = [
        family for family in FAMILIES if any(_is_combined(mesh) and cells[family, mesh] for mesh in further)
    ]
    reasons: dict[str, int] = {}
    singles = {name: [_cell(cells[name, parse_mesh(mesh)], reasons) for mesh in _PROBED] for name in FAMILIES}
    others = {str(mesh): [_cell(cells[family, mesh], reasons) for family in families] for mesh in further}
    return "\n\n".join(
        [
            _HEAD,
            _markdown("Family", _PROBED, singles),
            "\n".join(f"{number}. {reason}" for reason, number in reasons.items()),
            "## Further meshes",
            _markdown("Mesh", families, others),
        ]
    )


def _is_combined(mesh: Mesh) -> bool:
    return len(mesh.axes) > 1


def _markdown(corner: str, columns: Sequence[str], rows: dict[str, list[str]]) -> str:
    lines = [[corner, *(f"`{name}`" for name in columns)], ["---"] * (len(columns) + 1)]
    lines += [[f"`{name}`", *cells] for name, cells in rows.items() if set(cells) != {"-"}]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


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
        case ["run", family, *arguments]:
            sys.exit(run(family, arguments))
        case ["probe", *arguments]:
            sys.exit(probe(arguments))
        case ["table", *paths] if paths:
            print(table(paths))
        case _:
            sys.exit(__doc__)
