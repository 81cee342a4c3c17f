import re

import pytest

from conformance.families.catalogue import FAMILIES
from tests.models import small_model
from tests.running import ROOT, run_pytest

NO_HEAVY_IMPORT = """
import sys

def pytest_unconfigure():
    print("HEAVY:", sorted({"torch", "transformers", "hyper_parallel"} & set(sys.modules)))
"""


@pytest.fixture
def project(tmp_path):
    (tmp_path / "conftest.py").write_text(NO_HEAVY_IMPORT)
    (tmp_path / "test_own.py").write_text("def test_own():\n    assert 1 + 1 == 2\n")
    return tmp_path


def collected(run):
    return re.findall(r"::test_case\[(.+)\]", run.output)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--hp-family qwne3", "did you mean qwen3?"),
        ("--hp-family qwen --hp-mesh tp2", "write a mesh like"),
        ("--hp-family qwen --hp-mesh tp=0", "whole number above 0"),
        ("--hp-family qwen --hp-mesh tp=2,tp=2", "named twice"),
        ("--hp-family qwen --hp-mesh tp=64,dp=64", "4096 ranks, and the limit is 16"),
        ("--hp-family qwen --hp-mesh tp=2,ep=3", "ep=3 does not divide"),
        ("--hp-family qwen --hp-check foward", "did you mean forward?"),
        ("--hp-family qwen --hp-timeout nan", "seconds above 0"),
        ("--hp-family qwen --hp-rank-memory 4G", "a number of GiB above 0"),
        ("--hp-family qwen --hp-config hidden_act=silu", "a JSON value"),
        ("--hp-family qwen --hp-port absent.py:port", "there is no file"),
        ("--hp-family qwen --hp-port absent.module:port", "there is no module"),
        ("--hp-family llama --hp-check encoder", "no case is left"),
        ("--hp-model ./absent", "there is no folder"),
        ("--hp-model .", "no config.json"),
        ("--hp-family qwen3 --hp-config num_hiden_layers=1", "has no field 'num_hiden_layers'"),
        ("--hp-family qwen3 --hp-config rope_parameters.rope_thetta=9", "did you mean rope_theta?"),
        ("--hp-family qwen3 --hp-config attention_dropout=0.5", "stays off"),
        ("--hp-family qwen3 --hp-recipe conftest.py", "recipe="),
        ("--hp-family qwen3 --hp-recipe conftest.py --hp-port transformers", "only the hyper_parallel port"),
        ("--hp-family qwen3 --hp-known-failures absent.txt", "can't be read"),
        (f"--hp-model {ROOT}/fixtures/model_folders/lfs_shards", "Git LFS pointer"),
        ("--hp-mesh tp=2", "say what to judge"),
    ],
)
def test_bad_input_is_a_short_usage_error(project, arguments, message):
    run = run_pytest(arguments, cwd=project)
    assert run.code == pytest.ExitCode.USAGE_ERROR
    assert message in run.output
    assert len(run.output.strip().splitlines()) <= 3


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"config.json": '{"model_type": "qwen3"}'}, "has no weights"),
        ({"config.json": "[]", "model.safetensors": ""}, "no JSON object with a model_type"),
        ({"config.json": '{"model_type": "qw', "model.safetensors": ""}, "no JSON object with a model_type"),
    ],
)
def test_a_model_folder_that_is_not_whole_is_refused(project, files, message):
    for name, text in files.items():
        (project / name).write_text(text)
    run = run_pytest("--hp-model .", cwd=project)
    assert run.code == pytest.ExitCode.USAGE_ERROR
    assert message in run.output


def test_a_model_that_the_hub_does_not_give_is_refused(project):
    run = run_pytest("--hp-model absent/model", cwd=project, HF_HUB_OFFLINE="1")
    assert run.code == pytest.ExitCode.USAGE_ERROR
    assert "the hub gave no such model" in run.output


def test_a_checkpoint_that_lacks_a_weight_is_refused(project):
    model = small_model()
    model.save_pretrained(project / "model", state_dict={"lm_head.weight": model.lm_head.weight})
    run = run_pytest("--hp-model model", cwd=project)
    assert run.code == pytest.ExitCode.USAGE_ERROR
    assert "it lacks weights" in run.output


def test_an_unrelated_run_imports_no_torch(project):
    (project / "pytest.ini").write_text("[pytest]\nhp_families = qwen\n")
    run = run_pytest("-q", cwd=project, report=False)
    assert "1 passed" in run.output
    assert "HEAVY: []" in run.output
    assert "conformance" not in run.output


def test_the_projects_own_tests_run_only_when_named(project):
    arguments = "--hp-family qwen3 --hp-check forward --collect-only -q"
    assert "test_own" not in run_pytest(arguments, cwd=project).output
    both = run_pytest(arguments, "test_own.py", cwd=project)
    assert "test_own" in both.output
    assert collected(both)


def test_names_ignore_case_and_punctuation(project):
    run = run_pytest("--hp-family Qwen2.5-VL,LLAMA --hp-variant base --hp-check forward --co -q", cwd=project)
    assert {case.partition("-")[0] for case in collected(run)} == {"qwen2_5_vl", "llama"}


def test_the_quick_level_has_every_check_and_full_has_each_variant_alone(project):
    quick, full = (
        set(collected(run_pytest(f"--hp-family qwen3 --hp-level {level} --co -q", cwd=project)))
        for level in ("quick", "full")
    )
    assert {case.split("-")[3] for case in quick} == {case.split("-")[3] for case in full}
    assert {case.split("-")[2] for case in quick} < {case.split("-")[2] for case in full}
    assert {case.split("-")[1] for case in full} == {each.name for each in FAMILIES["qwen3"].variants}


def test_ini_keys_give_defaults_and_flags_win(project):
    ini = "[pytest]\nhp_families = qwen2\nhp_meshes = tp=3\nhp_checks = forward\nhp_variants = base\n"
    (project / "pytest.ini").write_text(ini)
    assert collected(run_pytest("--hp-check backward --co -q", cwd=project)) == ["qwen2-base-tp=3-backward"]


def test_a_path_elsewhere_does_not_hide_the_ini_file(project, tmp_path_factory):
    (project / "pytest.ini").write_text("[pytest]\nhp_meshes = tp=3\nhp_variants = base\n")
    elsewhere = tmp_path_factory.mktemp("elsewhere")
    run = run_pytest("--hp-family qwen2 --hp-check forward --co -q --hp-snapshots", elsewhere, cwd=project)
    assert collected(run) == ["qwen2-base-tp=3-forward"]


def test_a_report_folder_that_the_run_makes_does_not_mislead_its_workers(project, tmp_path_factory):
    (project / "pytest.ini").write_text("[pytest]\nhp_meshes = tp=2\nhp_variants = base\n")
    (project / "conftest.py").write_text(
        "def pytest_sessionstart(session):\n"
        "    with open('roots', 'a') as roots:\n"
        "        print(session.config.rootpath, file=roots)\n"
    )
    new = tmp_path_factory.mktemp("elsewhere") / "new"
    run = run_pytest("--hp-family qwen2 --hp-check forward -n 2 --hp-report", new, cwd=project, report=False)
    assert run.code == 0, run.output
    assert (project / "roots").read_text().splitlines() == [
        str(project)
    ] * 3  # the controller and two workers


def test_list_shows_families_variants_meshes_and_checks(project):
    run = run_pytest("--hp-list", cwd=project, report=False)
    assert run.code == 0
    assert all(word in run.output for word in ("qwen2_5_vl", "tie_word_embeddings", "tp=4", "encoder"))


def test_released_options_stay(project):
    released = "family port mesh check variant config model recipe level dtype"
    released += " seed timeout snapshots report strict list rules known"
    shown = set(re.findall(r"--hp-(\w+)", run_pytest("--help", cwd=project, report=False).output))
    assert shown >= set(released.split())
