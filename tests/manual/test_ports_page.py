import re
import shutil

import pytest

from tests.manual.pages import blocks
from tests.running import ROOT, run_pytest

PAGE = (ROOT / "docs/ports.md").read_text()


def copy_of(example, tmp_path):
    return shutil.copytree(ROOT / "examples" / example, tmp_path / example)


@pytest.mark.parametrize("file", ["own_port/ports.py", "own_family/conftest.py"])
def test_the_manual_shows_the_example_as_it_is(file):
    assert (ROOT / "examples" / file).read_text() in PAGE


def test_the_manual_shows_a_part_of_the_examples_test():
    assert blocks("ports", "python")[2] in (ROOT / "examples/own_family/test_tagger.py").read_text()


def test_a_newcomers_port_passes_and_has_the_faults_that_the_manual_says(tmp_path):
    folder, arguments = copy_of("own_port", tmp_path), re.search(r"^pytest (.+)", PAGE, re.MULTILINE)[1]
    assert [case["status"] for case in run_pytest(arguments, cwd=folder).cases] == ["passed"] * 2
    wider = run_pytest(
        arguments.partition("--hp-variant")[0], "-k", "sampling or intermediate_size", cwd=folder
    )
    assert wider.only(check="sampling")["status"] == "failed"
    assert wider.only(check="forward")["finding"]["kind"] == "crash"


def test_a_family_from_a_hook_and_a_test_of_ones_own(tmp_path):
    arguments = "--hp-family tagger --hp-mesh tp=2 --hp-port test_tagger.py:split_tagger test_tagger.py"
    run = run_pytest(arguments, cwd=copy_of("own_family", tmp_path))
    assert run.code == 0, run.output
    assert "9 passed" in run.output
    assert {case["variant"] for case in run.where(check="backward")} == {"base", "no_bias"}
