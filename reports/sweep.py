"""The sweep over all causal-LM types behind `support.py sweep`, and its table.

Each type has files in the folder: what the library proves of it, and what the judge finds of each port. A run
does what is missing, and starts nothing new once its minutes are over.
"""

import argparse
import json
import math
import re
import subprocess
import sys
import tempfile
import time
import warnings
from collections import Counter
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from conformance.families.discovery import causal_lm_types, types_with_tp_plan
from conformance.families.discovery.shrinking import shrink
from conformance.families.reference import has_experts, reference_config
from conformance.families.subject import Family, Subject, as_fields
from hyper_parallel import UnsplitWarning
from hyper_parallel.tools.empty_model import empty_model_of
from hyper_parallel.tools.plan import plan_model

MESHES = {
    "tp=2": {"tp": 2},
    "fsdp=2": {"fsdp": 2},
    "pp=2": {"pp": 2},
    "cp=2": {"cp": 2},
    "ep=2": {"fsdp": 2, "ep": 2},
}
# The merged models of each mesh. Together they hold every switch, and every size that fits beside the others.
_CELLS = dict.fromkeys(MESHES, ("sizes1",)) | {"tp=2": ("switches", "sizes1")}
_PORTS = {"hyper_parallel": list(MESHES), "transformers": ["tp=2"]}
_HEAD = """# Every causal-LM type

Made by [support.py](support.py) from real runs, with transformers {version}.
Each type has the judge's small config.

| Cell | Meaning |
|---|---|
| `proved` | Taken, by the family's recipe or a proved [inferred one](../docs/inference.md). Not judged |
| `N passed`, `N failed` | Cases that the judge ran on real ranks: {checks} |
| `refused (N)` | See reason N below |
| Split | The share of the small model's matrix weights of which a rank holds only its part at `tp=2` |
| transformers | If it has a tp plan, and its result in {theirs}; see the [audit](transformers/README.md) |
"""


def main(command: str, arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog=f"support.py {command}", epilog="Other options go to pytest.")
    parser.add_argument("--folder", type=Path, default=Path(__file__).parent / "sweep")
    parser.add_argument("--types", type=lambda text: text.split(","), default=causal_lm_types())
    parser.add_argument("--minutes", type=float, default=15, help="after which no new type is begun")
    parser.add_argument("--together", type=int, default=12, help="types in one run of the judge")
    parser.add_argument("--ports", type=lambda text: text.split(","), default=list(_PORTS), help="or none")
    options, for_pytest = parser.parse_known_args(arguments)
    if unknown := set(options.types).difference(causal_lm_types()):
        parser.error(f"{min(unknown)!r} is no causal-LM type")
    if command == "types":
        print(table(options.folder))
        return 0
    options.folder.mkdir(parents=True, exist_ok=True)
    end = time.monotonic() + 60 * options.minutes
    jobs = [
        partial(prove, options.folder, name) for name in _missing(options.folder, options.types, "proved")
    ]
    for port in (port for port in options.ports if port in _PORTS):
        names = _missing(options.folder, options.types, port)
        names = [name for name in names if port != "transformers" or name in types_with_tp_plan()]
        parts = (names[start : start + options.together] for start in range(0, len(names), options.together))
        jobs += [partial(judge, options.folder, part, port, for_pytest) for part in parts]
    while jobs and time.monotonic() < end:
        jobs.pop(0)()
    print(f"{len(jobs)} jobs are left; run this again" if jobs else "The sweep is complete")
    return int(bool(jobs))


def prove(folder: Path, name: str) -> None:
    found: dict[str, Any] = {"refused": {}, "meshes": [], "share": None}
    transformers.logging.set_verbosity_error()
    try:
        subject = Subject(Family(name, as_fields(shrink(transformers.CONFIG_MAPPING[name](), True))))
        build = partial(_empty_model, reference_config(subject))
        # A config may count experts that a switch of its own leaves out.
        names = " ".join(dict(build().named_modules()))
        has_some = has_experts(subject) and re.search("expert|router", names)
        found["meshes"] = [mesh for mesh in MESHES if mesh != "ep=2" or has_some]
    except Exception as error:  # a config's own validation raises what it likes
        found["unbuilt"] = " ".join(str(error).split())[:160]
    for mesh in found["meshes"]:
        try:
            with warnings.catch_warnings(record=True, action="always") as notes:
                weights = plan_model(build, MESHES[mesh], None, 1, 8)["parameters"].values()
        except NotImplementedError as error:
            found["refused"][mesh] = str(error).rpartition("can't be proved for it: ")[2]
            continue
        if mesh == "tp=2":
            sizes = Counter[bool]()
            for each in (each for each in weights if len(each["shape"]) > 1):
                sizes[each["shape"] != each["local_shape"]] += math.prod(each["shape"])
            found["share"] = sizes[True] / sizes.total()
            found["notes"] = [str(note.message) for note in notes if note.category is UnsplitWarning]
    _write(folder, name, "proved", found)


def _empty_model(config: Any) -> Any:
    config.architectures = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config.model_type]]
    return empty_model_of(config)


def judge(folder: Path, names: list[str], port: str, for_pytest: list[str]) -> None:
    """In the merged cells of each mesh that the port takes. `for_pytest` may name other checks."""
    left_out = [
        f"::test_case[{name}-{variant}-{'fsdp=2,ep=2' if mesh == 'ep=2' else mesh}-"
        for name, variant, mesh in product(names, _CELLS["tp=2"], _PORTS[port])
        if variant not in _CELLS[mesh] or mesh not in _taken(folder, name, port)
    ]
    with tempfile.TemporaryDirectory() as scratch:
        options = [f"--hp-family={','.join(names)}", f"--hp-port={port}", f"--hp-report={scratch}"]
        options += ["--hp-variant=switches,sizes1", *(f"--hp-mesh={mesh}" for mesh in _PORTS[port])]
        options += [*(f"--deselect={each}" for each in left_out), *(for_pytest or ["--hp-check=backward"])]
        subprocess.run([sys.executable, "-m", "pytest", "-q", *options], cwd=scratch, check=False)
        report = json.loads(Path(scratch, "report.json").read_bytes())
    for name in names if report["complete"] else ():
        keys = ("variant", "mesh", "check", "status", "reason")
        cases = [{key: case[key] for key in keys} for case in report["cases"] if case["family"] == name]
        _write(folder, name, port, cases)


def _taken(folder: Path, name: str, port: str) -> list[str]:
    proved = _read(folder, name, "proved")
    own = [mesh for mesh in proved["meshes"] if mesh not in proved["refused"]]
    return own if port == "hyper_parallel" else _PORTS[port]


def table(folder: Path) -> str:
    reasons: dict[str, int] = {}
    totals, checks, rows = Counter[tuple[str, str]](), set(), []
    their_variants: set[str] = set()
    with_a_plan = types_with_tp_plan()
    for name in causal_lm_types():
        if (proved := _read(folder, name, "proved")) is None:
            continue
        ours, theirs = (_read(folder, name, port) or [] for port in _PORTS)
        planned = [case for case in ours if case["variant"] in _CELLS["tp=2"]]
        checks |= {(case["variant"], case["check"]) for case in planned}
        their_variants |= {f"`{case['variant']}`" for case in theirs}
        cells, passed = [], {}
        for mesh in MESHES:
            cases = [case for case in ours if case["mesh"] in (mesh, f"fsdp=2,{mesh}")]
            cells.append(_cell(proved, mesh, cases, reasons))
            totals[mesh, "Taken"] += mesh in proved["meshes"] and mesh not in proved["refused"]
            statuses = {case["status"] for case in cases}
            passed[mesh] = statuses == {"passed"}
            totals[mesh, "Passed the judge"] += passed[mesh]
            totals[mesh, "Failed the judge"] += "failed" in statuses
        share = proved["share"]
        plan = ", ".join(["a plan", *_counts(theirs)]) if name in with_a_plan else "none"
        totals["tp=2", "transformers has a plan"] += name in with_a_plan
        totals["tp=2", "transformers passed"] += {case["status"] for case in theirs} == {"passed"}
        totals["tp=2", "Passed, with 90% split"] += (share or 0) >= 0.9 and passed["tp=2"]
        rows.append([f"`{name}`", "-" if share is None else f"{math.floor(100 * share)}%", *cells, plan])
    kinds = (
        "Taken",
        "Passed the judge",
        "Passed, with 90% split",
        "Failed the judge",
        "transformers has a plan",
        "transformers passed",
    )
    summary = [
        [kind, *(str(totals[mesh, kind]) if (mesh, kind) in totals else "" for mesh in MESHES)]
        for kind in kinds
    ]
    titles = [f"`{mesh}`" for mesh in MESHES]
    named = [", ".join(f"`{each}`" for each in sorted(set(part))) for part in zip(*checks, strict=True)]
    parts = [
        _HEAD.format(
            version=transformers.__version__,
            checks=" with ".join(named) or "none so far",
            theirs=", ".join(sorted(their_variants)) or "nothing so far",
        ),
        markdown([f"Of {len(rows)} types", *titles], summary) + "\n",
        markdown(["Type", "Split", *titles, "transformers"], rows) + "\n",
        *(f"{number}. {reason}" for reason, number in reasons.items()),
    ]
    return "\n".join(parts)


def _cell(proved: dict[str, Any], mesh: str, cases: list[dict[str, Any]], reasons: dict[str, int]) -> str:
    if reason := proved.get("unbuilt") or proved["refused"].get(mesh):
        reason = re.sub(r"^\w+(Model|LM|Decoder|Generation)\b", "The model", reason)
        label = "no small config" if "unbuilt" in proved else "refused"
        return f"{label} ({reasons.setdefault(reason, len(reasons) + 1)})"
    return ", ".join(_counts(cases)) or ("proved" if mesh in proved["meshes"] else "-")


def _counts(cases: list[dict[str, Any]]) -> list[str]:
    return [f"{count} {status}" for status, count in Counter(case["status"] for case in cases).items()]


def markdown(titles: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(line)} |" for line in (titles, ["---"] * len(titles), *rows))


def _missing(folder: Path, names: list[str], part: str) -> list[str]:
    return [name for name in names if _read(folder, name, part) is None]


def _read(folder: Path, name: str, part: str) -> Any:
    path = folder / f"{name}.{part}.json"
    return json.loads(path.read_bytes()) if path.exists() else None


def _write(folder: Path, name: str, part: str, value: Any) -> None:
    """In one step, so that an interrupted run leaves no half of a file."""
    (draft := folder / ".draft").write_text(json.dumps(value))
    draft.replace(folder / f"{name}.{part}.json")
