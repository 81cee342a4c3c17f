import re
import shutil
import subprocess
import sys

from conformance.families.catalogue import FAMILIES
from tests.models import small_model
from tests.running import ROOT, run_pytest

ON_EVERY_MESH = {"inventory", "forward", "backward", "step", "checkpoint", "generation", "sampling"}
CHECKS = ON_EVERY_MESH | {"layout", "encoder", "dropout", "precision"}


def assert_all_passed(run):
    assert run.code == 0, run.output
    assert {case["status"] for case in run.cases} == {"passed"}


def test_the_gate_has_every_family_and_every_axis():
    """`.ci/families` runs these cases, and would not miss one that is no longer collected."""
    run = run_pytest("--hp-family all --collect-only -q", report=False)
    cases = [case.split("-") for case in re.findall(r"::test_case\[(.+)\]", run.output)]

    def checks_on(mesh):
        return {check for *_, own, check in cases if own == mesh}

    for mesh in ("tp=2", "tp=4"):
        assert ["all", "base", mesh, "layout"] in cases
        assert {family for family, *_, own, _ in cases if own == mesh} >= set(FAMILIES)
    assert checks_on("tp=2") == CHECKS
    for mesh in ("pp=2", "dp=2", "fsdp=2", "cp=2", "tp=2,sp=1", "fsdp=2,ep=2", "cp=2,encoder_cp=2"):
        assert checks_on(mesh) >= {"inventory", "forward", "backward", "step", "generation", "dropout"}
        assert "precision" in checks_on(mesh) or mesh == "dp=2"
    assert all("checkpoint" in checks_on(mesh) for mesh in ("pp=2", "fsdp=2", "fsdp=2,ep=2"))
    assert all("sampling" in checks_on(mesh) for mesh in ("pp=2", "cp=2"))
    assert all(
        "encoder" in checks_on(mesh) for mesh in ("fsdp=2", "cp=2,encoder_cp=2", "tp=2,sp=1,encoder_cp=2")
    )


def test_a_wheel_from_a_git_url_runs_in_an_empty_folder_under_xdist(tmp_path):
    source, site, empty = (tmp_path / name for name in ("source", "site", "empty"))
    for package in ("hyper_parallel", "conformance"):
        shutil.copytree(ROOT / package, source / package)
    for file in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / file, source)
    for command in ("init", "add .", "-c user.name=test -c user.email=test@example.org commit -m all"):
        subprocess.run(["git", *command.split()], cwd=source, check=True, capture_output=True)
    install = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "-q",
        "--no-deps",
        "--no-compile",
        "--target",
        site,
        f"git+{source.as_uri()}",
    ]
    subprocess.run(install, check=True)
    empty.mkdir()
    installed = set(site.rglob("*"))

    arguments = "--hp-family qwen2_5_vl --hp-variant base --hp-mesh tp=2 -n 2 -v -p no:cacheprovider"
    run = run_pytest(arguments, cwd=empty, PYTHONPATH=str(site), PYTHONDONTWRITEBYTECODE="1")

    assert_all_passed(run)
    assert {case["check"] for case in run.cases} >= CHECKS
    assert len(list(site.glob("hyper_parallel/models/*/recipe.yaml"))) == len(
        list(ROOT.glob("hyper_parallel/models/*/recipe.yaml"))
    )
    assert set(site.rglob("*")) == installed
    assert not list(empty.iterdir())


def test_real_weights_pass():
    run = run_pytest("--hp-model HuggingFaceTB/SmolLM2-135M-Instruct --hp-mesh tp=2 --hp-check generation")
    assert_all_passed(run)
    assert [case["family"] for case in run.cases] == ["llama"]


def test_a_model_folder_passes_and_gets_one_check_on_further_axes(tmp_path):
    small_model().save_pretrained(tmp_path)
    run = run_pytest(f"--hp-model {tmp_path} --hp-mesh tp=2 --hp-check inventory,forward,backward")
    assert_all_passed(run)
    planned = run_pytest(f"--hp-model {tmp_path} --collect-only -q", report=False).output
    assert re.findall(r"base-cp=2-(\w+)", planned) == ["forward"]
