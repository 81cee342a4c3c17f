import os
import signal
import subprocess
from xml.etree import ElementTree

import pytest

from tests.processes import wait_until
from tests.running import PYTEST, ROOT, environment, port, run_pytest, with_ports

ONE_CASE = "--hp-family qwen3 --hp-variant base --hp-mesh tp=2 --hp-check forward"
UNRULY = ["raises_on_rank_1", "dies_on_rank_1", "rank_1_skips_a_barrier", "returns_nothing", "refuses"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("survival")


@pytest.fixture(scope="module")
def run(folder):
    ports = with_ports(*(f"unruly:{name}" for name in [*UNRULY, "replicates"]))
    return run_pytest(f"{ONE_CASE} --hp-timeout 3 --junitxml junit.xml", *ports, cwd=folder, cold=True)


@pytest.mark.parametrize(
    ("name", "kind", "ranks", "words"),
    [
        ("raises_on_rank_1", "crash", [1], "a missing shard"),
        ("dies_on_rank_1", "crash", [1], "SIGKILL"),
        ("rank_1_skips_a_barrier", "hang", [1], "barrier"),
        ("returns_nothing", "structure", [0, 1], "NoneType"),
    ],
)
def test_the_rank_at_fault_is_named(run, name, kind, ranks, words):
    finding = run.only(port=port(f"unruly:{name}"))["finding"]
    assert (finding["kind"], finding["ranks"]) == (kind, ranks)
    assert words in finding["message"]


def test_the_case_after_them_passes(run):
    assert run.only(port=port("unruly:replicates"))["status"] == "passed"
    assert run.code == pytest.ExitCode.TESTS_FAILED


def test_the_report_has_the_released_fields(run):
    assert run.report["schema"] == 1
    assert run.report["versions"].keys() >= {"torch", "transformers"}
    case = run.only(port=port("unruly:dies_on_rank_1"))
    assert case.keys() >= {"id", "family", "variant", "port", "mesh", "check", "seconds", "status", "finding"}
    assert case["finding"].keys() >= {"kind", "where", "ranks", "message", "rerun"}
    assert run.only(port=port("unruly:refuses"))["finding"] is None


def test_junit_counts_a_refusal_as_skipped(run, folder):
    suite = ElementTree.parse(folder / "junit.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures"), suite.get("skipped")) == ("6", "4", "1")


def test_last_failed_and_k_pick_cases(run, folder):
    ports = with_ports(*(f"unruly:{name}" for name in [*UNRULY, "replicates"]))
    again = run_pytest(f"{ONE_CASE} --lf -k 'not barrier' --co -q", *ports, cwd=folder)
    assert again.output.count("::test_case[") == 3


def test_the_rerun_line_works_when_pasted(run, folder):
    case = run.only(port=port("unruly:raises_on_rank_1"))
    again = run_pytest(case["finding"]["rerun"].removeprefix("pytest"), cwd=folder)
    assert [(other["id"], other["finding"]) for other in again.cases] == [(case["id"], case["finding"])]


def test_a_run_of_refusals_fails(tmp_path):
    run = run_pytest(ONE_CASE, *with_ports("unruly:refuses"), cwd=tmp_path)
    assert (run.code, run.only()["status"]) == (pytest.ExitCode.TESTS_FAILED, "refused")
    assert "not on Tuesdays" in run.output


def test_strict_fails_a_refusal(tmp_path):
    run = run_pytest(
        f"{ONE_CASE} --hp-strict --hp-mesh tp=2,sp=1", *with_ports("unruly:replicates"), cwd=tmp_path
    )
    assert "takes no sp" in run.only(status="failed")["finding"]["message"]


def is_alive(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout
    return bool(state.strip()) and "Z" not in state


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "kill"])
def test_no_rank_and_no_temporary_file_outlives_pytest(tmp_path, ending, workers):
    command = [*PYTEST, *ONE_CASE.split(), f"-n={workers}", *with_ports("unruly:stalls")]
    command += ["--hp-cov=cov", f"--hp-cov-source={ROOT}/fixtures/ports/unruly.py", "--basetemp=pytests"]
    (temporary := tmp_path / "temporary").mkdir()
    with subprocess.Popen(
        command,
        cwd=tmp_path,
        env=environment(TMPDIR=str(temporary)),
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as process:
        try:
            wait_until(lambda: len(list(tmp_path.glob("*.pid"))) == 3, 120)
        finally:
            # A terminal sends Ctrl-C to the whole group; a kill reaches pytest alone.
            (os.killpg if ending == signal.SIGINT else os.kill)(process.pid, ending)
    wait_until(lambda: not any(is_alive(path.stem) for path in tmp_path.glob("*.pid")), 30)
    wait_until(lambda: not any(temporary.iterdir()), 30)
