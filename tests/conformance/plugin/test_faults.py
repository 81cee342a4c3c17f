"""Two pytest processes update one folder of snapshots and one passing list at once. One is interrupted."""

import json
import os
import shutil
import signal
import subprocess

import pytest

from tests.processes import assert_all_end, wait_until
from tests.running import PYTEST, ROOT, Run, environment, port, run_pytest, with_ports

ONE_CASE = "--hp-family qwen3 --hp-variant base --hp-mesh tp=2 --hp-check inventory"
UPDATE = f"{ONE_CASE} --hp-snapshots snapshots --snapshot-update --hp-passing passing.txt --hp-passing-update"
DISRUPTIVE = ["is_killed_in_a_collective", "prints_megabytes", "calls_exit", "refuses_with_markup", "behaves"]
USED_TO_PASS = f"qwen3-base-tp=2-inventory-{port('disruptive:refuses_with_markup')}"
STORED = ROOT / "fixtures/snapshots/qwen3/inventory"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    shutil.copytree(STORED, folder / "snapshots/qwen3/inventory")
    (folder / "snapshots/qwen3/inventory/base-tp=2.json").unlink()
    (folder / "passing.txt").write_text(USED_TO_PASS)
    return folder


@pytest.fixture(scope="module")
def runs(folder):
    ports = ["--hp-port=hyper_parallel", *with_ports("unruly:replicates", "disruptive:stalls")]
    report = folder / "interrupted/report.json"
    with subprocess.Popen(
        [*PYTEST, *UPDATE.split(), *ports, "--hp-report=interrupted"],
        cwd=folder,
        env=environment(),
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as process:
        try:
            ports = ["--hp-port=hyper_parallel", *with_ports(*(f"disruptive:{name}" for name in DISRUPTIVE))]
            disrupted = run_pytest(UPDATE, *ports, cwd=folder, cold=True)
            wait_until((folder / "stalled").exists, 120)
            meanwhile = Run(None, "", json.loads(report.read_text()))
        finally:
            process.send_signal(signal.SIGINT)
        output = process.communicate()[0]
    interrupted = Run(process.returncode, output, json.loads(report.read_text()))
    return {"disrupted": disrupted, "meanwhile": meanwhile, "interrupted": interrupted}


@pytest.mark.parametrize(
    ("name", "ranks", "words"),
    [
        ("is_killed_in_a_collective", [1], ["rank 1 was ended by SIGKILL", "last collective: all_reduce"]),
        ("prints_megabytes", [0, 1], ["raised ValueError: after the flood"]),
        ("calls_exit", [0, 1], ["raised SystemExit: 0"]),
    ],
)
def test_the_finding_says_what_happened(runs, name, ranks, words):
    finding = runs["disrupted"].only(port=port(f"disruptive:{name}"))["finding"]
    assert finding["kind"] == "crash"
    # A slower rank may not have raised yet when the case ends.
    assert set() < set(finding["ranks"]) <= set(ranks)
    assert all(each in finding["message"] for each in words)


def test_the_run_goes_on_and_its_output_stays_short(runs):
    run = runs["disrupted"]
    assert run.only(port=port("disruptive:behaves"))["status"] == "passed"
    assert (run.code, run.report["complete"]) == (pytest.ExitCode.TESTS_FAILED, True)
    assert "bytes of output left out" in run.output
    assert len(run.output) + len(json.dumps(run.report)) < 100_000


def test_a_case_that_used_to_pass_fails_when_refused(runs):
    assert "used to pass, and is now refused" in runs["disrupted"].only(id=USED_TO_PASS)["finding"]["message"]


def test_an_interrupted_run_reports_what_it_had_judged(runs, folder):
    run = runs["interrupted"]
    assert (run.code, run.report["complete"]) == (pytest.ExitCode.INTERRUPTED, False)
    assert [case["status"] for case in run.cases] == ["passed"] * 2
    assert "these results are incomplete" in run.output
    assert "Incomplete" in (folder / "interrupted/index.html").read_text()


def test_a_kill_would_have_left_a_report_too(runs):
    assert runs["meanwhile"].report["complete"] is False
    assert runs["meanwhile"].only(port="hyper_parallel")["status"] == "passed"


def test_no_process_is_left(runs, folder):
    assert_all_end(folder)


def test_no_snapshot_is_damaged_and_neither_run_undoes_the_other(runs, folder):
    found = {path.name: path.read_bytes() for path in (folder / "snapshots/qwen3/inventory").iterdir()}
    for path in STORED.iterdir():
        assert json.loads(found.pop(path.name)) == json.loads(path.read_bytes())
    assert [set(json.loads(text)) for text in found.values()] == [{"differences", "shards"}] * 2
    passed = {case["id"] for run in runs.values() for case in run.where(status="passed")}
    assert set((folder / "passing.txt").read_text().splitlines()) == passed | {USED_TO_PASS}


@pytest.mark.parametrize("option", ["--hp-report", "--hp-cov"])
def test_a_read_only_folder_is_refused_before_any_case(tmp_path, option):
    (tmp_path / "locked").mkdir(mode=0o555)
    # Root writes anywhere, unless it gives that up.
    as_a_user = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"] * (os.geteuid() == 0)
    if as_a_user and not shutil.which("setpriv"):
        pytest.skip("no folder is read-only to root, and there is no setpriv")
    command = [*as_a_user, *PYTEST, *ONE_CASE.split(), f"{option}=locked"]
    ended = subprocess.run(command, cwd=tmp_path, env=environment(), capture_output=True, text=True)
    assert ended.returncode == pytest.ExitCode.USAGE_ERROR
    assert (
        ended.stderr.strip() == f"ERROR: {option} {tmp_path}/locked: it can't be written: Permission denied"
    )


def test_a_report_that_fails_at_the_end_is_a_message_and_no_traceback(tmp_path):
    (tmp_path / "conftest.py").write_text(
        "import shutil\ndef pytest_collection_finish():\n    shutil.rmtree('out')"
    )
    run = run_pytest(f"{ONE_CASE} --hp-report out -k none_of_them", cwd=tmp_path, report=False)
    assert "RUN FAILED: the report can't be written" in run.output
    assert "Traceback" not in run.output
