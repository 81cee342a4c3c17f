import pytest
import torch
import transformers
from torch import nn
from torch.distributed.fsdp import fully_shard

import conformance
from tests.running import port, run_pytest


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 8), nn.Dropout(0.5), nn.BatchNorm1d(8))
        self.first, self.second = nn.Linear(8, 2), nn.Linear(8, 5)

    def forward(self, points):
        hidden = self.body(points)
        return {"first": self.first(hidden), "rest": [self.second(hidden)]}


def points(index, generator):
    return {"points": torch.randn(9 + index, 3, generator=generator)}


def tiny_gpt2():
    return transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2)
    )


FAMILY = conformance.Family("two_heads", TwoHeads, points, meshes=["fsdp=2"])


def sharded(model, mesh):
    return fully_shard(model, mesh=mesh)


def spoils_the_second_output(model, mesh):
    model.second.register_forward_hook(lambda _, args, output: output.flip(0))
    return sharded(model, mesh)


class Loads(conformance.Port):
    def from_checkpoint(self, folder, mesh):
        return sharded(transformers.AutoModelForCausalLM.from_pretrained(folder), mesh)


@pytest.mark.parametrize("dtype", ["float64", "bfloat16"])
def test_a_right_port_of_any_module_passes(dtype):
    cases = conformance.assert_conforms(sharded, FAMILY, dtype=dtype)
    assert [case["check"] for case in cases if case["status"] == "passed"] == [
        "inventory",
        "forward",
        "backward",
        "step",
        "dropout",
        "precision",
    ]
    assert any("running statistics differ" in note for case in cases for note in case["notes"])


def test_a_fault_in_any_output_is_located():
    with pytest.raises(AssertionError, match="first divergence: second"):
        conformance.assert_conforms(spoils_the_second_output, FAMILY)


def test_a_transformers_model_needs_no_batch_builder():
    family = conformance.Family("tiny_gpt2", tiny_gpt2)
    cases = conformance.assert_conforms(sharded, family, mesh="fsdp=2", checks=["backward", "generation"])
    assert [case["status"] for case in cases] == ["passed"] * 2


def test_a_port_may_build_from_a_checkpoint():
    (case,) = conformance.assert_conforms(Loads, "llama", mesh="fsdp=2", checks="backward", variants="base")
    assert case["status"] == "passed"


def test_a_refusal_is_no_pass():
    with pytest.raises(AssertionError, match=r"no case was judged.*Tuesdays"):
        conformance.assert_conforms(port("unruly:refuses"), FAMILY, checks="forward")


def unseeded_points(index, generator):
    return {"points": torch.randn(6, 3)}


def test_a_reference_that_is_random_or_cannot_be_built_is_rejected():
    with pytest.raises(ValueError, match="two runs of the reference differ"):
        conformance.assert_conforms(sharded, conformance.Family("random", TwoHeads, unseeded_points))
    with pytest.raises(ValueError, match=r"wide: .*widht"):
        conformance.assert_conforms(
            sharded, conformance.Family("typo", TwoHeads, points, {"wide": {"widht": 3}})
        )


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="top level"):
        conformance.assert_conforms(lambda model, mesh: model, "qwen3")
    with pytest.raises(ValueError, match="tp2"):
        conformance.assert_conforms(sharded, "qwen3", mesh="tp2")
    with pytest.raises(ValueError, match="may have only letters"):
        conformance.assert_conforms(sharded, conformance.Family("../up", TwoHeads, points))


def test_a_family_from_an_entry_point_is_listed(tmp_path):
    (tmp_path / "zoo.py").write_text(
        "import conformance\ndef yak(): ...\nYAK = conformance.Family('yak', yak)\n"
    )
    (tmp_path / "zoo-1.dist-info").mkdir()
    (tmp_path / "zoo-1.dist-info/METADATA").write_text("Name: zoo\nVersion: 1\n")
    (tmp_path / "zoo-1.dist-info/entry_points.txt").write_text("[conformance.families]\nyak = zoo:YAK\n")
    assert "\nyak\n" in run_pytest("--hp-list", cwd=tmp_path, report=False, PYTHONPATH=str(tmp_path)).output
