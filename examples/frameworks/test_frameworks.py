"""Run by `tox -e frameworks`, which installs the frameworks."""

import subprocess
import sys
from pathlib import Path

import pytest

import conformance

HERE = Path(__file__).parent
# Under tp, a fault of torchtitan's fails every model with experts, and would hide any other.
REPAIRED = "../../reports/frameworks/behind_the_faults.py"


def require_a_green_run(*arguments):
    command = [sys.executable, "-m", "pytest", "-q", "--hp-known-failures=known_failures.txt", "--hp-strict"]
    ended = subprocess.run([*command, *arguments], cwd=HERE, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr


@pytest.mark.parametrize(
    ("port", "family"),
    [
        ("torchtitan_port.py:Llama", "llama"),
        ("torchtitan_port.py:Torchtitan", "qwen3"),
        (f"{REPAIRED}:WithBothSums", "qwen3_moe"),
        ("megatron_port.py:Megatron", "llama"),
        ("megatron_port.py:Megatron", "qwen3"),
        *((f"deepspeed_port.py:{name}", "qwen3") for name in ("zero1", "zero2", "zero3", "zero2_mixed")),
        *((f"accelerate_port.py:{name}", "qwen3") for name in ("ddp", "fsdp2", "fsdp2_mixed")),
    ],
)
def test_the_default_plan_finds_only_the_known_faults(port, family):
    require_a_green_run(f"--hp-port={port}", f"--hp-family={family}")


@pytest.mark.parametrize(
    "port", ["torchtitan_port.py:Torchtitan", f"{REPAIRED}:WithTheRoutersSum", f"{REPAIRED}:WithBothSums"]
)
def test_torchtitans_experts_on_each_pair_of_axes(port):
    meshes = [f"--hp-mesh={mesh}" for mesh in ("tp=2,ep=2", "fsdp=4,ep=2", "fsdp=2,tp=2,ep=2")]
    require_a_green_run(
        f"--hp-port={port}", "--hp-family=qwen3_moe", "--hp-variant=base", "--hp-check=backward", *meshes
    )


def test_the_audits_faults_show_without_the_judge():
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    subprocess.run([*command, HERE / "../../reports/frameworks/confirm.py"], check=True)


@pytest.mark.parametrize(
    ("port", "mesh", "check", "words"),
    [
        (
            "torchtitan.py:LeavesANormOutOfThePlan",
            "tp=2",
            "backward",
            [
                "model.layers.1.post_attention_layernorm.weight",
                "layers.1.ffn_norm.weight",
                "reduction is missing",
            ],
        ),
        (
            "torchtitan.py:ConvertsWithoutThePermutation",
            "tp=2",
            "forward",
            [
                "model.layers.0.self_attn (in the port, layers.0.attention)",
                "order of the port's rotary embedding",
            ],
        ),
        (
            "megatron.py:SkipsASum",
            "tp=2",
            "forward",
            ["down_proj (in the port, module.decoder.layers.1.mlp.linear_fc2)", "reduction is missing"],
        ),
        (
            "megatron.py:SkipsAGradientSum",
            "tp=2",
            "backward",
            ["self_attn (in the port, module.decoder.layers.1.self_attention)", "its input is only a part"],
        ),
        (
            "megatron.py:CutsGateAndUpAtTheMiddle",
            "tp=2",
            "forward",
            [
                "layers.0.mlp.linear_fc1.weight is cut at its middle",
                "rows 40:80 hold gate_proj.weight[40:80]",
            ],
        ),
        (
            "deepspeed.py:LeavesAWeightOutOfItsPartitions",
            "fsdp=2",
            "backward",
            ["first wrong gradient: model.layers.1.input_layernorm.weight", "1 of 21 gradients"],
        ),
        ("deepspeed.py:HasALearningRateOfZero", "fsdp=2", "step", ["wrong update", "it is zero"]),
        (
            "accelerate.py:FsdpIgnoresANorm",
            "fsdp=2",
            "backward",
            ["first wrong gradient: model.layers.1.input_layernorm.weight", "reduction is missing"],
        ),
    ],
)
def test_a_planted_fault_is_located(port, mesh, check, words):
    with pytest.raises(AssertionError) as raised:
        conformance.assert_conforms(
            f"{HERE}/planted/in_{port}", "llama", mesh=mesh, checks=check, variants="base"
        )
    assert [each for each in words if each not in str(raised.value)] == [], str(raised.value)
