import json
import math
import re
import sys

import pytest

from conformance.families.subject import Family, Subject
from conformance.findings import Finding, Outcome, Reading
from conformance.plan.cases import Case, PortSpec
from conformance.plan.meshes import parse_mesh
from conformance.report.matrix import matrix_lines
from conformance.report.records import case_record, write_report
from fixtures.ports.disruptive import MARKUP
from tests.browser import CHROMIUM, browser
from tests.running import port, run_pytest, with_ports

PORTS = [
    "faulty_tp:SkipsTheAttentionSumInOneLayer",
    "faulty_tp:SkipsTheHeadNormSum",
    "disruptive:raises_markup",
    "disruptive:refuses_with_markup",
]
WANTED = [
    "inventory] and (qwen3-base or qwen3-vocab_size)",
    "encoder] and base",
    "qwen3-base and (forward and OneLayer or backward and HeadNorm or forward and markup)",
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("report")


@pytest.fixture(scope="module")
def run(folder):
    selection = "--hp-family qwen3,qwen2_5_vl --hp-variant base,vocab_size --hp-mesh tp=2 --hp-report ."
    wanted = " or ".join(f"({each})" for each in WANTED)
    ports = ["--hp-port=hyper_parallel", *with_ports(*PORTS)]
    run = run_pytest(selection, "-k", wanted, *ports, cwd=folder, report=False)
    run.report = json.loads((folder / "report.json").read_text())
    return run


@pytest.fixture(scope="module")
def page(folder, request):
    if not CHROMIUM:
        pytest.skip("there is no chromium on PATH")
    request.getfixturevalue("run")
    with browser(folder / "profile") as page:
        page.open(folder / "index.html")
        yield page


def over(finding):
    return [each["name"] for each in finding["readings"] if each["error"] > each["bound"]]


def test_the_terminal_has_the_matrix(run):
    assert re.search(r"\n +tp=2\n", run.output)
    assert re.search(r"\nqwen3 hyper_parallel +2P\n", run.output)
    assert re.search(r":refuses_with_markup +1R\n", run.output)
    assert "3 passed (P), 3 failed (F), 1 refused (R)" in run.output


def test_a_wide_matrix_goes_on_in_further_blocks():
    records = [{"family": "a", "port": "p", "mesh": f"tp={size}", "status": "skipped"} for size in (16, 2, 4)]
    assert matrix_lines(records, 14) == ["   tp=2  tp=4", "a  1S    1S", "   tp=16", "a  1S", "3 skipped (S)"]


def test_the_error_crosses_its_bound_at_the_fault(run):
    forward, backward = (run.only(port=port(name))["finding"] for name in PORTS[:2])
    for finding in (forward, backward):
        assert over(finding)[0] == finding["where"] != finding["readings"][0]["name"]
    assert "lm_head" in over(forward)
    assert all(name.endswith(("q_norm.weight", "k_norm.weight")) for name in over(backward))


def test_nan_and_huge_errors_of_a_deep_model_stay_valid_json_and_are_drawn(tmp_path):
    readings = [Reading(f"layer {number}", 0.0, 1e-6) for number in range(1000)]
    readings[500:502] = Reading("named", math.inf, 1e-6), Reading("next", math.inf, 1e-6)
    readings[900] = Reading("huge", sys.float_info.max, 1e-6)
    case = Case(Subject(Family("deep")), PortSpec("p", "p"), parse_mesh("tp=2"), "forward", 1)
    outcome = Outcome("failed", Finding("value", "named", (0,), "wrong", tuple(readings)))
    write_report(tmp_path, [case_record(case, outcome, 0, "pytest")], complete=True)
    report = json.loads((tmp_path / "report.json").read_text(), parse_constant=pytest.fail)
    kept = report["cases"][0]["finding"]["readings"]
    assert len(kept) <= 150
    assert [each["name"] for each in kept if each["error"] is None] == ["named", "huge"]
    assert (tmp_path / "index.html").read_text().count('class="over"') == 2


def test_one_variants_shards_are_kept_with_like_layers_folded(run):
    (kept,) = [each for each in run.report["shards"] if each["case"].startswith("qwen3-")]
    assert kept["case"] == "qwen3-base-tp=2-inventory"
    assert (
        kept["weights"]["model.layers.0-1.mlp.down_proj.weight"]
        == "[:, 0:40] on rank 0; [:, 40:80] on rank 1"
    )


def test_the_page_fetches_nothing(page, folder):
    asked = [event["params"] for event in page.events if event["method"] == "Network.requestWillBeSent"]
    assert [each["request"]["url"] for each in asked] == [(folder / "index.html").as_uri()]


def test_users_markup_stays_text(page):
    assert page.each("img, script", "e.tagName") == []
    assert page.value("document.title") == "Conformance report"
    # In the finding, in the ranks' output, and as the reason for a refusal.
    assert sum(MARKUP in text for text in page.each("pre, td", "e.textContent")) == 3


def test_each_failure_in_the_matrix_leads_to_its_finding(page, run):
    reached = page.each(".matrix a", "document.querySelector(e.hash).textContent")
    assert sorted(reached) == sorted(case["finding"]["message"] for case in run.where(status="failed"))


def test_wrong_tensors_are_drawn_above_right_ones(page):
    heights = "[...e.querySelectorAll('{}')].map(dot => dot.getBoundingClientRect().y)"
    wrong, right = (page.each("svg", heights.format(kind)) for kind in (".over", ".within"))
    assert len(wrong) == 2
    assert all(max(above) < min(below) for above, below in zip(wrong, right, strict=True))


def test_shards_are_drawn_where_they_lie(page):
    boxes = (
        "[...e.querySelectorAll('i')].map(i => [i.offsetLeft, i.offsetTop, i.offsetWidth, i.offsetHeight])"
    )
    drawn = dict(page.each("[open] .shards tbody tr", f"[e.cells[0].textContent, {boxes}]"))
    assert drawn["model.layers.0-1.mlp.down_proj.weight"] == [[0, 0, 32, 20], [32, 0, 32, 20]]
    assert drawn["model.layers.0-1.mlp.up_proj.weight"] == [[0, 0, 64, 10], [0, 10, 64, 10]]
    assert drawn["model.norm.weight"] == [[0, 0, 64, 20]] * 2


def test_the_packing_is_drawn_to_scale(page):
    widths = dict(page.each(".bars i", "[e.title, e.getBoundingClientRect().width]"))
    assert widths["padding x 4"] > 10
    assert widths["patches 0-23"] == pytest.approx(6 * widths["padding x 4"], rel=0.01)
