"""One run on two workers in which every case passes, so that only the gate's own conditions fail it."""

import re
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from conformance.report.page import render
from tests.running import ROOT, environment, run_pytest

PORT = """\
import torch.distributed as dist


def port(model, mesh):
    if dist.get_rank() == 1:
        model.on_the_second_rank = True
    if model.config.vocab_size == 97:
        model.on_one_worker = True
    else:
        model.on_the_other_worker = True
    return model
"""
FILES = {
    "__init__.py": "",
    "ports.py": PORT,
    "tested.py": "def twice(x):\n    return 2 * x\n\n\ntwice(1)\n",
    "forgotten.py": "NEVER = 'imported'\n",
}
SKIPS_ALL = """
def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker("skip")
"""
CASE = "qwen3-{}-tp=2-{}-mine.ports:port"
ELSEWHERE = [CASE.format("head_dim", "step"), "llama-gone-tp=2-step-mine.ports:port", "qwen3-gone-tp=2-step"]
GONE = CASE.format("gone", "forward")


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gate")
    (folder / "mine").mkdir()
    for name, text in FILES.items():
        (folder / "mine" / name).write_text(text)
    unit_tests = [sys.executable, "-m", "coverage", "run", "--data-file=unit", "mine/tested.py"]
    subprocess.run(unit_tests, cwd=folder, env=environment(COVERAGE_PROCESS_CONFIG=""), check=True)
    (folder / "passing.txt").write_text("\n".join(["# ours", GONE, *ELSEWHERE]))
    return folder


@pytest.fixture(scope="module")
def run(project):
    return run_pytest(
        "--hp-family qwen3 --hp-variant base,vocab_size --hp-mesh tp=2 --hp-check forward,inventory -n 2 -v "
        "--hp-port mine.ports:port --hp-passing passing.txt --hp-passing-update --hp-fail-stale "
        "--hp-cov cov --hp-cov-unit unit --hp-cov-floors package=95,module=80",
        f"--hp-cov-source=mine,{ROOT}/conformance/judge/verdict.py",
        cwd=project,
    )


def shares(run, name):
    (row,) = [row for row in run.report["coverage"]["modules"] if row["name"].endswith(name)]
    return row["conformance"], row["unit"], row["both"]


def test_lines_count_on_every_rank_of_every_worker_and_in_the_judge(run):
    assert shares(run, "mine/ports.py") == (100, 0, 100)
    assert 50 < shares(run, "verdict.py")[0] < 100


def test_the_unit_tests_are_shown_apart(run):
    assert shares(run, "mine/tested.py") == (0, 100, 100)
    assert re.search(r"\nmine/tested.py +3 +0.0% +100.0% +100.0%\n", run.output)


def test_floors_fail_a_run_whose_cases_all_pass(run):
    assert [case["status"] for case in run.cases] == ["passed"] * 4
    assert run.code == pytest.ExitCode.TESTS_FAILED
    assert [problem for problem in run.report["problems"] if " mine" in problem and "floor" in problem] == [
        "the package mine is 91.6% covered, under its floor of 95%",
        "the module mine/forgotten.py is 0.0% covered, under its floor of 80%",
    ]
    assert "RUN FAILED: the module mine/forgotten.py" in run.output
    assert "under 80%" in render(run.report)


def test_coverage_is_written_as_html_and_xml(run, project):
    rates = {
        each.get("name"): each.get("line-rate")
        for each in ElementTree.parse(project / "cov/coverage.xml").iter("class")
    }
    assert (rates["ports.py"], rates["tested.py"], rates["forgotten.py"]) == ("1", "1", "0")
    assert "forgotten.py" in (project / "cov/html/index.html").read_text()


def test_an_update_adds_its_cases_and_leaves_the_others(run, project):
    ids = sorted([GONE, *ELSEWHERE, *(case["id"] for case in run.cases)])
    assert (project / "passing.txt").read_text().splitlines() == ["# ours", *ids]


def test_only_an_entry_that_no_case_can_have_is_stale(run):
    assert [problem.split()[-1] for problem in run.report["problems"] if "stale" in problem] == [GONE]


def test_a_variants_cases_stay_on_one_worker(run):
    places = set(re.findall(r"\[(gw\d)\].* PASSED .*\[qwen3-(\w+)-", run.output))
    assert len(places) == len(dict(places)) == 2


def test_only_a_snapshot_that_no_case_can_have_is_stale(tmp_path):
    stored = shutil.copytree(ROOT / "fixtures/snapshots/qwen3", tmp_path / "snapshots/qwen3")
    for name in ("gone-tp=2", "gone-tp=2-seed=3", "head_dim-tp=3"):
        (stored / f"inventory/{name}.json").write_text("{}")
    run = run_pytest(
        "--hp-family qwen3 --hp-mesh tp=2 --hp-snapshots snapshots --hp-fail-stale -k none_of_them",
        cwd=tmp_path,
    )
    assert run.report["problems"] == [f"stale snapshot, which no case has: {stored}/inventory/gone-tp=2.json"]


def test_a_listed_case_that_a_marker_skips_fails_the_run(tmp_path):
    (tmp_path / "passing.txt").write_text("qwen3-base-tp=2-forward\n")
    (tmp_path / "conftest.py").write_text(SKIPS_ALL)
    run = run_pytest(
        "--hp-family qwen3 --hp-variant base --hp-check forward --hp-passing passing.txt", cwd=tmp_path
    )
    (problem,) = run.report["problems"]
    assert problem.startswith("qwen3-base-tp=2-forward: it used to pass, and is now skipped")


def test_unit_data_from_before_an_edit_is_refused(project, run):
    (project / "mine/forgotten.py").touch()
    again = run_pytest("--hp-family qwen3 --hp-cov cov --hp-cov-source mine --hp-cov-unit unit", cwd=project)
    assert again.code == pytest.ExitCode.USAGE_ERROR
    assert "forgotten.py has changed since it was measured" in again.output
