import functools
import re

import pytest

from tests.conformance.checks.planted import CORRECT, FAULTY, TP, VL
from tests.running import ROOT, port, run_pytest, with_ports

# Keeps, of the default level's cases, those that are listed in the environment.
CHOOSER = """
import os

def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if item.callspec.id in os.environ["WANTED"].splitlines()]
"""


@pytest.fixture(scope="module")
def findings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("planted")
    (folder / "conftest.py").write_text(CHOOSER)

    @functools.cache
    def of(setup):
        _, family, _, mesh = setup.split()
        wanted = [
            f"{family}-{variant}-{mesh}-{check}-{port(name)}"
            for name, (variant, check, _) in FAULTY[setup].items()
        ]
        run = run_pytest(
            f"{setup} --hp-timeout 20", *with_ports(*FAULTY[setup]), cwd=folder, WANTED="\n".join(wanted)
        )
        return {name: run.only(port=port(name))["finding"] for name in FAULTY[setup]}

    return of


@pytest.mark.parametrize(("setup", "name"), [(setup, name) for setup in FAULTY for name in FAULTY[setup]])
def test_the_fault_is_caught_and_located(findings, setup, name):
    finding = findings(setup)[name]
    assert finding, "it passed"
    assert FAULTY[setup][name][2] in finding["where"], finding["message"]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("SkipsTheHeadNormSum", "a reduction is missing"),
        ("SkipsTheMlpSum", "a reduction is missing"),
        ("DividesTheBias", "0.500 times the reference"),
        ("SumsTheMlpTwice", "2.00 times the reference"),
        ("OneRankSkipsASum", "all_reduce of 7168 x float64 in model.layers.0.mlp.down_proj"),
    ],
)
def test_findings_name_the_likely_cause(findings, name, words):
    assert words in findings(TP)[f"faulty_tp:{name}"]["message"]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("OnlyTheFirstRankGathers", "while exporting"),
        ("JoinsShardsInReverse", "after tp=1 loaded what tp=2 saved"),
        ("DropsTheMomentumOnAnotherMesh", "the optimizer's state"),
        ("OverwritesInPlace", "a killed save"),
        ("TidiesUpOnlyInAHandler", "a killed save"),
        ("StartsAfreshWithoutTheFile", "state.pt is missing"),
        ("OnlyOneRankSeesTheDamage", "is truncated"),
        ("ClearsTheWeightsBeforeItReads", "must change nothing"),
        ("OneRankMapsTheWholeFolder", "did not read on rank 1\n"),
        ("OneRankReadsTheWholeFolder", "more than its own shards on rank 1\n"),
    ],
)
def test_checkpoint_findings_name_the_part_of_the_check(findings, name, words):
    assert words in findings(TP)[f"checkpoints:{name}"]["message"]


@pytest.mark.parametrize("setup", CORRECT)
def test_the_ports_that_they_spoil_pass(setup):
    run = run_pytest(f"{setup} --hp-variant base,sequence_length", *with_ports(*CORRECT[setup]))
    assert not run.where(status="failed")
    for name in CORRECT[setup]:
        assert {case["check"] for case in run.where(port=port(name), status="passed")} >= {"backward", "step"}


def test_the_dealt_tower_passes_with_another_merge_size():
    run = run_pytest(f"{VL} --hp-variant num_heads+spatial_merge_size", *with_ports(*CORRECT[VL]))
    assert not run.where(status="failed")
    assert {case["check"] for case in run.where(status="passed")} >= {"backward", "generation"}


def test_every_port_in_the_folder_is_listed():
    listed = {name for table in (CORRECT, FAULTY) for names in table.values() for name in names}
    for path in (ROOT / "fixtures/ports").glob("*.py"):
        for name in re.findall(r"^class (\w+)\((?!nn\.|torch\.)", path.read_text(), re.MULTILINE):
            assert f"{path.stem}:{name}" in listed
