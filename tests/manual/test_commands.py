import contextlib
import re
import shlex
import shutil
from itertools import pairwise

import pytest
import transformers
import yaml

import hyper_parallel
from conformance.judge.process import JudgeProcess
from conformance.plugin import options
from conformance.plugin.settings.reading import read_settings
from conformance.plugin.settings.request import Request
from tests.manual.pages import blocks, run_python, run_shell
from tests.models import assert_close, labelled, small_model
from tests.running import ROOT


def printed_by(script, folder):
    code, printed = run_shell(script, folder)
    assert code == 0, printed
    return printed


def loss_of_the_generated_model(cwd):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(cwd)
        model = run_python("codegen", hyper_parallel=hyper_parallel, path_or_id=f"{cwd}/model")["model"]
    assert type(model).__module__ == "generated.modeling_qwen3"
    return model(**labelled("unmasked")).loss.detach()


def test_codegen(ranks, tmp_path):
    shutil.copytree(ROOT / "examples/recipes", tmp_path / "examples/recipes")
    assert "1 passed" in printed_by(blocks("codegen", "sh")[0], tmp_path)
    (reference := small_model()).save_pretrained(tmp_path / "model")
    loss, _ = ranks(2).run(loss_of_the_generated_model, str(tmp_path))
    assert_close(loss, reference(**labelled("unmasked")).loss)


def test_plan(tmp_path):
    transformers.Qwen3MoeConfig(num_hidden_layers=2).save_pretrained(tmp_path / "path/to")
    assert "all_to_all" in printed_by(blocks("command", "sh")[0], tmp_path)


def test_a_new_family(tmp_path):
    assert "1 passed" in printed_by(blocks("command", "sh")[1], tmp_path)


@pytest.fixture
def project(tmp_path):
    """One that has a port, and has followed the pages on CI and on coverage."""
    (package := tmp_path / "my_package").mkdir()
    (package / "__init__.py").touch()
    (package / "ports.py").write_text(blocks("ports", "python")[0].replace("split_mlps", "parallelize"))
    (tmp_path / "pyproject.toml").write_text(blocks("ci", "toml")[0] + blocks("coverage", "toml")[0])
    return tmp_path


def test_an_adopters_gate_passes_and_then_fails_on_a_refusal(project):
    printed_by(blocks("ci", "sh")[0], project)
    gate = yaml.safe_load(blocks("ci", "yaml")[0])[0]["run"]
    assert "1 passed" in printed_by(gate, project)
    assert (project / "reports/index.html").exists()

    (project / "my_package/ports.py").write_text("def parallelize(model, mesh): raise NotImplementedError")
    code, printed = run_shell(gate, project)
    assert (code, "it used to pass" in printed) == (1, True), printed


def test_coverage(project):
    (project / "test_import.py").write_text("def test_it(): import my_package.ports")
    printed_by(blocks("ci", "sh")[0], project)
    # The unit tests' run takes no --hp option.
    script = blocks("coverage", "sh")[0].replace("coverage run", "PYTEST_ADDOPTS= coverage run")
    assert "my_package/ports.py" in printed_by(script, project)
    assert (project / "reports/coverage/coverage.xml").exists()


def cases_of(arguments):
    """Those that the command would run, found without starting pytest or a rank."""
    words, by_flag = shlex.split(arguments, comments=True), {each.flag: each for each in options.OPTIONS}
    assert {word for word in words if word.startswith("--hp-")} <= {*by_flag, "--hp-list"}
    typed = {by_flag[flag]: [value] for flag, value in pairwise(words) if flag in by_flag}
    for spec in typed.pop(options.PORT, []):
        file, _, name = spec.partition(":")
        assert f"class {name}(" in (ROOT / file).read_text()
    with contextlib.closing(JudgeProcess()) as judge:
        return read_settings(Request(typed, ROOT, []), judge).cases()


@pytest.mark.parametrize(
    "page", ["plugin", "cells", "checks", "training-checks", "findings", "report", "layout-check"]
)
def test_the_judges_commands_have_cases(page):
    lines = re.findall(r"^pytest (.+)", "".join(blocks(page, "sh")), re.MULTILINE)
    assert lines
    assert all(map(cases_of, lines))


def test_the_models_named_in_the_manual_can_be_chosen():
    section = (ROOT / "docs/cells.md").read_text().partition("## Choosing models by name")[2]
    names = ",".join(re.findall(r"^\| `(\w\S*)` \|", section, re.MULTILINE))
    cases = cases_of(f"--hp-family qwen3 --hp-variant {names}")
    assert {case.subject.variant.name for case in cases} == set(names.split(","))
