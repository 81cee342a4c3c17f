"""The default plan as a user meets it: narrowing, refusals, stored files and one finding for each cause."""

import re
import shlex
from xml.etree import ElementTree

import pytest

from conformance.report.page import render
from tests.running import ROOT, port, run_pytest

QWEN3 = "--hp-family qwen3 --hp-mesh tp=2"
PORTS = """
import conformance


def picky(model, mesh):
    if model.config.vocab_size % 2 or model.config.num_key_value_heads == 2:
        raise NotImplementedError("not this one")
    if model.config.tie_word_embeddings:
        model.lm_head.register_forward_hook(lambda _, args, logits: 2 * logits)
    if model.config.attention_bias and model.config.pad_token_id is not None:
        model.model.norm.register_forward_hook(lambda _, args, hidden: 2 * hidden)
    return model


@conformance.declare(leaves_alone=["tp"])
def spoilt_by_inference(model, mesh):
    def spoil(module, args, logits):
        module.has_inferred = getattr(module, "has_inferred", False) or not logits.requires_grad
        return 2 * logits if module.has_inferred and logits.requires_grad else logits

    model.lm_head.register_forward_hook(spoil)
    return model


def decodes_only_in_float32(model, mesh):
    def require_float32(module, args):
        if args[0].shape[1] == 1 and args[0].element_size() == 8:
            raise RuntimeError("no kernel")

    model.model.norm.register_forward_pre_hook(require_float32)
    return model


@conformance.declare(axes=["cp", "dp"], checks=["backward"])
def declared(model, mesh):
    return model


@conformance.declare(axes="tp")
def misdeclared(model, mesh):
    return model
"""
PICKY = "qwen3-{}-tp=2-forward-ports.py:picky"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cells")
    (folder / "ports.py").write_text(PORTS)
    (folder / "known.txt").write_text(f"{PICKY.format('tie_word_embeddings')} @ lm_head  # the tie\n")
    # As the last release wrote it: no merged model has these conditions alone.
    (folder / "passing.txt").write_text("\n".join(map(PICKY.format, ["head_dim", "num_key_value_heads_2"])))
    return folder


@pytest.fixture(scope="module")
def picky(folder):
    lists = "--hp-known-failures known.txt --hp-passing passing.txt --hp-fail-stale"
    return run_pytest(f"{QWEN3} --hp-check forward --hp-port ports.py:picky {lists}", cwd=folder)


def test_neither_a_refusal_nor_a_known_failure_hides_a_fault(picky):
    for variant in ("switches", "sizes1", "sizes3"):
        finding = picky.only(variant=variant)["finding"]
        assert (finding["where"], finding["conditions"]) == ("model.norm", ["pad_token_id", "attention_bias"])
    assert picky.output.count("first divergence: model.norm, on ranks 0 and 1\n") == 1


def test_what_passes_beside_a_known_failure_is_recorded(picky):
    known = picky.only(variant="sizes2")
    assert (known["status"], known["known_failure_lines"]) == ("xfailed", [1])
    assert picky.only(variant="sizes2_without_tie_word_embeddings")["status"] == "passed"
    assert picky.report["stale_known_failures"] == picky.report["problems"] == []


def test_a_listed_case_that_the_plan_lacks_is_still_guarded(picky):
    assert picky.only(variant="head_dim")["status"] == "passed"
    assert "used to pass" in picky.only(variant="num_key_value_heads_2")["finding"]["message"]


def test_the_rerun_line_runs_the_narrowed_model(picky, folder):
    rerun = shlex.split(picky.only(variant="sizes1")["finding"]["rerun"])
    again = run_pytest(shlex.join(rerun[1:]), cwd=folder)
    assert again.only(variant="pad_token_id+attention_bias")["finding"]["where"] == "model.norm"


def test_a_fault_that_needs_an_earlier_check_has_that_in_its_rerun_line(folder):
    selection = "--hp-variant switches --hp-mesh tp=2 --hp-check inventory,forward,backward"
    run = run_pytest(f"--hp-family qwen3 {selection} --hp-port ports.py:spoilt_by_inference", cwd=folder)
    finding = run.only(status="failed")["finding"]
    assert selection in finding["rerun"]
    assert "only on a port that has run the checks forward" in finding["message"]


def test_a_port_that_earlier_checks_have_run_is_tried_in_float32_too(folder):
    selection = "--hp-variant switches --hp-check forward,generation"
    run = run_pytest(f"{QWEN3} {selection} --hp-port ports.py:decodes_only_in_float32", cwd=folder)
    case = run.only(check="generation")
    assert (case["status"], "judged in float32" in case["notes"][-1]) == ("passed", True)


def test_one_missing_all_reduce_is_one_finding(tmp_path):
    junit = tmp_path / "junit.xml"
    run = run_pytest(QWEN3, f"--hp-port={port('faulty_tp:SkipsTheMlpSum')}", f"--junitxml={junit}")
    failed = run.where(status="failed")
    assert len(run.output.splitlines()) <= 80
    assert run.output.count("rerun:") == 1
    assert f"{len(failed) - 1} more cases share this cause" in run.output
    assert f"{len(failed)} failed" in run.output.splitlines()[-1]
    assert len(list(ElementTree.parse(junit).iter("failure"))) == len(failed) > 10
    page = render(run.report)
    assert page.count("--hp-variant") == 1
    assert all(
        text in page for text in (run.report["run"]["started"], "float64 · seed 0", "--hp-family=qwen3")
    )


@pytest.mark.parametrize(
    ("spec", "words"),
    [("broken.py:port", "No module named 'absent'"), ("ports.py:misdeclared", "declares axes='tp'")],
)
def test_a_port_that_cannot_be_loaded_is_one_error_before_any_case(folder, spec, words):
    (folder / "broken.py").write_text("import absent\n")
    run = run_pytest(f"{QWEN3} --hp-port {spec}", cwd=folder)
    assert (run.code, run.output.count(words)) == (pytest.ExitCode.USAGE_ERROR, 1)
    assert len(run.output.splitlines()) <= 40


def test_meshes_and_checks_follow_from_a_declaration(folder):
    ports = "--hp-port ports.py:declared --hp-port ports.py:picky"
    run = run_pytest(f"--hp-family qwen3 {ports} --collect-only -q", cwd=folder, report=False)
    cases = re.findall(r"\[qwen3-\w+-(.+)-(\w+)-ports.py:(\w+)\]", run.output)
    declared = {(mesh, check) for mesh, check, name in cases if name == "declared"}
    assert declared == {(mesh, "backward") for mesh in ("cp=2", "cp=3", "dp=2", "dp=2,cp=2")}
    assert {mesh for mesh, _, name in cases if name == "picky"} == {"tp=2", "tp=4"}


def test_the_repository_stores_only_what_the_gate_reads():
    run = run_pytest("--hp-family all --collect-only -q", report=False)
    planned = set(re.findall(r"::test_case\[(.+)\]", run.output))
    listed = {line for line in (ROOT / "fixtures/passing.txt").read_text().splitlines() if line[0] != "#"}
    snapshots = (ROOT / "fixtures/snapshots").glob("*/*/*.json")
    assert listed == planned
    assert {f"{path.parts[-3]}-{path.stem}-{path.parts[-2]}" for path in snapshots} <= planned
