import re
import shutil

import pytest

from conformance.families.catalogue import FAMILIES
from conformance.families.features import FEATURES
from conformance.plan.cells import default_cells
from conformance.ports.contract import Port
from conformance.ports.declaration import OFFERS, Declaration
from tests.manual.pages import blocks, run_python
from tests.running import ROOT, run_pytest

PAGE = (ROOT / "docs/ports.md").read_text()


def copy_of(example, tmp_path):
    return shutil.copytree(ROOT / "examples" / example, tmp_path / example)


@pytest.mark.parametrize("file", ["own_port/ports.py", "own_family/conftest.py"])
def test_the_manual_shows_the_example_as_it_is(file):
    assert (ROOT / "examples" / file).read_text() in PAGE


def test_the_manual_shows_a_part_of_the_examples_test():
    assert blocks("ports", "python")[3] in (ROOT / "examples/own_family/test_tagger.py").read_text()


def test_a_newcomers_port_passes_and_has_the_faults_that_the_manual_says(tmp_path):
    folder, arguments = copy_of("own_port", tmp_path), re.search(r"^pytest (.+)", PAGE, re.MULTILINE)[1]
    assert [case["status"] for case in run_pytest(arguments, cwd=folder).cases] == ["passed"] * 2
    faulty = "--hp-variant base,intermediate_size -k '(base and sampling) or (intermediate_size and forward)'"
    wider = run_pytest(arguments.partition("--hp-variant")[0] + faulty, cwd=folder)
    assert wider.only(check="sampling")["status"] == "failed"
    assert wider.only(check="forward")["finding"]["kind"] == "crash"


def test_the_declared_port_gets_the_meshes_that_the_manual_says():
    port = run_python("ports", 1)["split_and_shard"]
    axes = Declaration.of(port.axes, port.checks, port.offers).axes_for("qwen3")
    meshes = {str(cell.mesh) for cell in default_cells(FAMILIES["qwen3"], axes)}
    assert meshes == {"tp=2", "tp=4", "fsdp=2", "fsdp=2,tp=2"}


def test_the_manual_has_every_method_and_offer():
    methods = [name for name, member in vars(Port).items() if callable(member)]
    assert [name for name in (*methods, *OFFERS) if not re.search(rf"`{name}[`(]", PAGE)] == []


def test_the_manual_has_every_feature():
    page = (ROOT / "docs/frameworks.md").read_text()
    assert [name for name in FEATURES if f"`{name}`" not in page] == []


def test_the_readme_shows_a_frameworks_port_as_it_is():
    assert (ROOT / "examples/frameworks/deepspeed_port.py").read_text() in blocks("README", "python")


def test_the_manuals_port_of_accelerate_passes(tmp_path):
    (tmp_path / "ports.py").write_text("\n".join(blocks("frameworks", "python")))
    run = run_pytest(
        "--hp-family qwen3 --hp-port ports.py:ForPretraining --hp-variant base --hp-check step", cwd=tmp_path
    )
    assert run.only()["declined"] == ["left_padding", "generation", "attention_bias"], run.output


SPY = """
from pathlib import Path
import conformance

def note(keywords):
    with Path("keywords").open("a") as file:
        print(*keywords, file=file)

class Spy(conformance.Port):
    leaves_alone = ["tp"]

    def build(self, model, mesh):
        return model

    def call(self, model, **inputs):
        note(inputs)
        return model(**inputs)

    def generate(self, model, **arguments):
        note(arguments)
        return model.generate(**arguments)
"""


def test_the_manual_has_every_keyword_that_a_port_gets(tmp_path):
    (tmp_path / "ports.py").write_text(SPY)
    run = run_pytest(
        "--hp-family qwen3_vl_moe --hp-variant base --hp-mesh tp=1 --hp-port ports.py:Spy", cwd=tmp_path
    )
    assert run.code == 0, run.output
    section = PAGE.partition("## Keywords")[2].partition("\n## ")[0]
    passed = set((tmp_path / "keywords").read_text().split())
    assert {"labels", "top_k", "video_grid_thw"} <= passed <= set(re.findall(r"`(\w+)`", section))


def test_a_family_from_a_hook_and_a_test_of_ones_own(tmp_path):
    arguments = "--hp-family tagger --hp-mesh tp=2 --hp-port test_tagger.py:split_tagger test_tagger.py"
    run = run_pytest(arguments, cwd=copy_of("own_family", tmp_path))
    assert run.code == 0, run.output
    assert "9 passed" in run.output
    assert {case["variant"] for case in run.where(check="backward")} == {"base", "no_bias"}
