"""Makes the support table from real runs.

python reports/support.py run qwen3 --hp-level full --hp-report reports/qwen3
python reports/support.py table reports/*/report.json > reports/support.md
"""

import json
import sys
from collections import Counter, defaultdict
from pathlib import Path

import pytest

from conformance.families.axis_meshes import full_level
from conformance.families.catalogue import FAMILIES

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

Made by [support.py](support.py) from the plugin's reports. A cell counts the cases that passed, one for each
variant and [check](../docs/checks.md); `-` was not run. `support.py run FAMILY` takes one model that has the
hard conditions together: odd lengths and sizes, tied embeddings and any short window.
"""


def run(family: str, arguments: list[str]) -> int:
    fields = dict(_HARD)
    for variant in FAMILIES[family].variants:
        fields |= _ODD_EXPERTS if variant.name == "num_experts" else {}
        if variant.name == "use_sliding_window":
            fields |= {name: json.loads(text) for name, text in variant.fields}
    config = [f"--hp-config={name}={json.dumps(value)}" for name, value in fields.items()]
    return pytest.main([f"--hp-family={family}", "--hp-variant=sequence_length", *config, *arguments])


def table(paths: list[str]) -> str:
    reports = [json.loads(Path(path).read_bytes()) for path in paths]
    cases = {case["id"]: case for report in reports for case in report["cases"]}
    cells: dict[tuple[str, str], list[dict]] = defaultdict(list)
    for case in cases.values():
        if case["port"] == "hyper_parallel":
            cells[case["mesh"], case["family"]].append(case)
    order = ["tp=2", "tp=3", "tp=4", *full_level(False), *full_level(True)]
    meshes = dict.fromkeys([*(mesh for mesh in order if mesh in dict(cells.keys())), *dict(cells.keys())])
    families = sorted({family for _, family in cells})
    reasons: dict[str, int] = {}
    rows = [["Mesh", *(f"`{family}`" for family in families)], ["---"] * (len(families) + 1)]
    rows += [[f"`{mesh}`", *(_cell(cells[mesh, family], reasons) for family in families)] for mesh in meshes]
    lines = [_HEAD, *(f"| {' | '.join(row)} |" for row in rows), ""]
    return "\n".join([*lines, *(f"{number}. {reason}" for reason, number in reasons.items())]).rstrip()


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
        case ["table", *paths] if paths:
            print(table(paths))
        case _:
            sys.exit(__doc__)
