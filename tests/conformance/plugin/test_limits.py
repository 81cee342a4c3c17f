"""The limits, and odd names, as a user meets them."""

import os
import subprocess
import sys

import pytest

from tests.running import PYTEST, environment, run_pytest

CONFTEST = """
import time

import conformance


def stuck_in_backward():
    import torch

    model = torch.nn.Linear(3, 2)
    model.register_forward_hook(stall_later)
    return model


def stall_later(module, args, output):
    if output.requires_grad:
        output.register_hook(stall)


def stall(gradient=None):
    with open("stalls", "a") as stalls:
        stalls.write("x")
    time.sleep(600)


def batch(index, generator):
    import torch

    return {"input": torch.randn(4, 3, generator=generator)}


def pytest_hp_families():
    return [conformance.Family("late", stuck_in_backward, batch), conformance.Family("early", stall, batch)]
"""
PORTS = """
import os
import time


def replicates(model, mesh):
    return model


def hoards(model, mesh):
    hoard = b"x" * 2**30
    time.sleep(600)


def floods(model, mesh):
    print("x" * 2**21)
    time.sleep(600)


def raises(model, mesh):
    raise ValueError(os.fsdecode(b"na\\xefve"))


def refuses(model, mesh):
    raise NotImplementedError(os.fsdecode(b"na\\xefve"))
"""
ONE_CASE = "--hp-family qwen3 --hp-variant base --hp-mesh tp=2 --hp-check forward"
LATIN_1 = os.fsdecode(b"caf\xe9")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="other file systems take only UTF-8")


@pytest.fixture
def project(tmp_path):
    (tmp_path / "conftest.py").write_text(CONFTEST)
    (tmp_path / "ports.py").write_text(PORTS)
    return tmp_path


def test_a_reference_that_never_returns_is_waited_for_once(project):
    selection = "--hp-family late --hp-mesh tp=1 --hp-mesh dp=1 --hp-check backward --hp-dtype float32"
    run = run_pytest(f"{selection} --hp-port ports.py:replicates --hp-reference-timeout 3", cwd=project)
    for finding in (run.only(mesh=mesh)["finding"] for mesh in ("tp=1", "dp=1")):
        assert (finding["kind"], finding["where"]) == ("hang", "the reference")
        assert "no result in 3 s (--hp-reference-timeout" in finding["message"]
        assert finding["message"].endswith("in stall")
        assert "--hp-reference-timeout 3" in finding["rerun"]
    assert (project / "stalls").read_text() == "x"


def test_a_builder_that_never_returns_is_a_usage_error(project):
    run = run_pytest("--hp-family early --hp-reference-timeout 1", cwd=project)
    assert (run.code, "the reference gave no result in 1 s" in run.output) == (4, True), run.output


def test_each_limit_costs_one_case_and_is_named(project):
    (project / "pytest.ini").write_text("[pytest]\nhp_rank_output = 1\n")
    run = run_pytest(
        "--hp-family qwen3 --hp-variant base,num_hidden_layers+tie_word_embeddings --hp-mesh tp=1",
        *("--hp-check=forward", "--hp-rank-memory=0.9", "--hp-max-modules=50"),
        *(f"--hp-port=ports.py:{name}" for name in ("hoards", "floods", "replicates")),
        cwd=project,
    )
    hoards, floods = (run.only(variant="base", port=f"ports.py:{name}") for name in ("hoards", "floods"))
    assert "rank 0 used more than 0.9 GiB of memory" in hoards["finding"]["message"]
    assert "rank 0 wrote more than 1 MiB of output" in floods["finding"]["message"]
    assert run.only(status="passed")["id"] == "qwen3-base-tp=1-forward-ports.py:replicates"
    assert ["more than 50 modules" in case["reason"] for case in run.where(status="refused")] == [True] * 3


@on_linux
def test_names_that_are_not_utf8_cross_from_the_workers(project):
    (project / f"{LATIN_1}.py").write_text(PORTS)
    ports = [f"--hp-port={LATIN_1}.py:{name}" for name in ("raises", "refuses", "replicates")]
    run = run_pytest(f"{ONE_CASE} -n 2 --hp-passing passing --hp-passing-update", *ports, cwd=project)
    assert [case["status"] for case in run.cases] == ["failed", "refused", "passed"], run.output
    assert run.report["complete"]
    assert run.cases[0]["finding"]["rerun"].endswith(r"--hp-port $'caf\xe9.py:raises' --hp-passing passing")
    assert (project / "passing").read_text().splitlines()[1:] == [run.cases[2]["id"]]


@on_linux
def test_a_folder_that_xdist_cannot_name_is_a_usage_error(tmp_path):
    (tmp_path / LATIN_1).mkdir()
    command = [*PYTEST, *ONE_CASE.split(), "-n2"]
    ended = subprocess.run(command, cwd=tmp_path / LATIN_1, env=environment(), capture_output=True)
    assert (ended.returncode, b"whose name is not UTF-8" in ended.stderr) == (4, True)
