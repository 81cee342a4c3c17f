"""The `layout` check as a user runs it."""

import json

from tests.running import ROOT, run_pytest

WRONG_RECIPE_PORT = """
from pathlib import Path

from conformance.ports.library import LibraryPort

port = LibraryPort(str(Path(__file__).with_name("recipe.yaml")))
"""

# Ranks import the port, so only these ops are left with samples.
FEW_OPS_PORT = """
from conformance.ports.hyper_parallel.layout_oracle.catalogue import SAMPLE_FUNCTIONS
from conformance.ports.library import LibraryPort

for name in set(SAMPLE_FUNCTIONS) - {"neg", "fill_", "item"}:
    del SAMPLE_FUNCTIONS[name]
port = LibraryPort()
"""


def test_a_family_fails_for_a_wrong_recipe_and_for_a_wrong_rule_that_it_runs(tmp_path):
    override = {"match": "*mlp", "style": "mlp", "inputs": ["gate_proj"], "shared": ["up_proj"]}
    (tmp_path / "recipe.yaml").write_text(json.dumps({"plan_overrides": [override]}))
    (tmp_path / "wrong_recipe.py").write_text(WRONG_RECIPE_PORT)
    recipe, rule = f"{tmp_path}/wrong_recipe.py:port", f"{ROOT}/fixtures/faulty_rules.py:BiasOnEveryRank"

    run = run_pytest(
        "--hp-family qwen3 --hp-mesh tp=2 --hp-check layout", "--hp-port", recipe, "--hp-port", rule
    )

    finding = run.only(port=recipe)["finding"]
    assert (finding["kind"], finding["where"]) == ("structure", "mul")
    assert "model.layers.0.mlp fails validation" in finding["message"]
    finding = run.only(port=rule)["finding"]
    assert (finding["kind"], finding["where"]) == ("value", "linear")


def test_torch_s_rules_fail_with_every_wrong_op_named(tmp_path):
    (tmp_path / "few_ops.py").write_text(FEW_OPS_PORT)

    run = run_pytest(
        "--hp-family all --hp-check layout --hp-rules torch --hp-mesh tp=2 -k all-base",
        f"--hp-port={tmp_path}/few_ops.py:port",
    )

    finding = run.only(family="all")["finding"]
    assert (run.code, finding["kind"], finding["where"]) == (1, "value", "fill_")
    assert "also wrong: item\n" in finding["message"]
    assert "fill_(<5x3 as P(sum)>, 2) on a mesh of 2: output 1, as P(sum), holds 4 " in finding["message"]
