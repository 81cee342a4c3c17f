"""What the judge says of correct ports that it once failed, and of what it could not judge."""

import shutil

import pytest

from tests.running import ROOT, run_pytest

PORTS = """
import functools

import torch
import torch.distributed as dist
from autograd_collectives import own_chunk, sum_backward, sum_forward
from peft import LoraConfig, get_peft_model
from torch.nn.parallel import DistributedDataParallel

from conformance import Port


class AveragesGradients(Port):
    def build(self, model, mesh):
        return model

    def sync_gradients(self, model):
        for parameter in model.parameters():
            if parameter.grad is not None:
                dist.all_reduce(parameter.grad)
                parameter.grad /= dist.get_world_size()


class SpoilsTheCrossAttention(AveragesGradients):
    def build(self, model, mesh):
        for layer in model.get_decoder().layers:
            layer.encoder_attn.register_forward_hook(lambda _, args, output: (output[0] * torch.nan, None))
        return model


def with_lora(model):
    config = LoraConfig(r=4, target_modules=["q_proj", "down_proj"], modules_to_save=["lm_head"])
    return get_peft_model(model, config)


def lora_under_ddp(model, mesh):
    return DistributedDataParallel(with_lora(model))


class DrawsLoraOnEachReplica(AveragesGradients):
    def build(self, model, mesh):
        return with_lora(model)


class SplitsBloomsHeads(Port):
    def build(self, model, mesh):
        group = mesh.get_group("tp")

        def own_biases(attention, args, kwargs):
            alibi = kwargs["alibi"].unflatten(0, (len(args[0]), -1))
            return args, kwargs | {"alibi": own_chunk(alibi, 1, group).flatten(0, 1)}

        def by_rows(linear, inputs):
            return sum_forward(inputs @ linear.weight.T, group) + linear.bias

        for attention in (block.self_attention for block in model.transformer.h):
            qkv, dense = attention.query_key_value, attention.dense
            for linear, name, dim in ((qkv, "weight", 0), (qkv, "bias", 0), (dense, "weight", 1)):
                shard = own_chunk(getattr(linear, name), dim, group).clone()
                setattr(linear, name, torch.nn.Parameter(shard))
            attention.num_heads //= group.size()
            attention.register_forward_pre_hook(own_biases, with_kwargs=True)
            qkv.register_forward_pre_hook(lambda _, args: sum_backward(args[0], group))
            dense.forward = functools.partial(by_rows, dense)
        return model


def refuses_bfloat16(model, mesh):
    if model.dtype == torch.bfloat16:
        raise NotImplementedError("no half precision")
    return DistributedDataParallel(model)
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "ports.py").write_text(PORTS)
    shutil.copy(ROOT / "fixtures/ports/autograd_collectives.py", tmp_path)
    return tmp_path


def test_weights_that_no_batch_reaches_are_listed_and_fail_a_strict_run(folder):
    command = "--hp-family whisper --hp-variant base --hp-mesh dp=2 --hp-check backward"
    command += " --hp-port ports.py:SpoilsTheCrossAttention"
    run = run_pytest(command, cwd=folder)
    assert (run.code, run.only()["status"]) == (0, "passed")
    assert "model.decoder.layers.1.encoder_attn.*" in run.only()["unreached"]
    assert "note: no batch reaches these weights" in run.output

    strict = run_pytest(command, "--hp-strict", cwd=folder)
    assert strict.only()["finding"]["where"] == "model.decoder.layers.0.encoder_attn.*"


def test_peft_adapters_pass_unless_each_replica_draws_its_own(folder):
    run = run_pytest(
        "--hp-family qwen3 --hp-variant base --hp-mesh dp=2",
        "--hp-check=inventory,backward,step,dropout,precision",
        "--hp-port=ports.py:lora_under_ddp",
        "--hp-port=ports.py:DrawsLoraOnEachReplica",
        cwd=folder,
    )
    assert {case["status"] for case in run.where(port="ports.py:lora_under_ddp")} == {"passed"}, run.output
    assert "note: the port freezes these" in run.output
    assert "note: the port's dropout is right only with a seed for each rank" in run.output
    finding = run.only(port="ports.py:DrawsLoraOnEachReplica", check="inventory")["finding"]
    assert finding["where"].endswith("layers.0.self_attn.q_proj.lora_A.default.weight")


def test_a_refused_dtype_refuses_no_other_check(folder):
    run = run_pytest(
        "--hp-family qwen3 --hp-variant base --hp-mesh dp=2 --hp-check precision,checkpoint",
        "--hp-port=ports.py:refuses_bfloat16",
        cwd=folder,
    )
    assert "in bfloat16: no half precision" in run.only(check="precision")["reason"]
    assert run.only(check="checkpoint")["reason"] == "the port has no save and load methods"


def test_an_update_is_allowed_one_rounding_of_the_stored_weight(folder):
    """Bloom runs only in float32. At this seed, one element of a norm's weight is rounded the other way."""
    run = run_pytest(
        "--hp-family bloom --hp-variant base --hp-mesh tp=2 --hp-check step --hp-seed 8",
        "--hp-port=ports.py:SplitsBloomsHeads",
        cwd=folder,
    )
    assert run.only()["status"] == "passed", run.output


def test_experts_that_get_other_tokens_in_bfloat16_are_no_fault():
    selection = "--hp-variant sizes3 --hp-mesh fsdp=2,ep=2 --hp-check precision --hp-seed 862410140"
    run = run_pytest(f"--hp-family qwen3_vl_moe {selection} --hp-dtype float32")
    assert run.only()["status"] == "passed", run.output


def test_a_router_without_topk_leaves_its_experts_unjudged_in_bfloat16():
    run = run_pytest(
        "--hp-family phimoe --hp-port transformers --hp-variant base --hp-mesh tp=2 --hp-check precision"
    )
    assert "the router uses no topk" in run.only(status="passed")["notes"][-1]
