"""Shows torchtitan's faults without the judge: `torchrun --nproc-per-node 2 confirm.py`.

Each function builds one of torchtitan's own debug models as its trainer does, and compares it with the same
model unsplit. It asserts that the fault is there, and that it goes when the suspected cause is taken away.
"""

import copy
import sys
from dataclasses import replace
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2] / "examples/frameworks"))

import on_cpu.torchtitan  # noqa: F401
import repairs
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.tensor import DTensor
from torchtitan.config import JobConfig, Training
from torchtitan.distributed import ParallelDims
from torchtitan.models import qwen3

# Everything is float32. Rounding makes relative errors near 1e-6.
WRONG = 1e-3


def build(flavor, fsdp=1, tp=1, ep=1, **changes):
    args = replace(copy.deepcopy(qwen3.qwen3_args[flavor]), n_layers=1, **changes)
    dims = ParallelDims(1, fsdp, 1, tp, 1, ep, 1, world_size=2)
    with torch.device("meta"):
        split = qwen3.Qwen3Model(args)
    qwen3.parallelize_qwen3(split, dims, JobConfig(training=Training(mixed_precision_param="float32")))
    torch.manual_seed(0)
    with torch.no_grad():
        split.to_empty(device="cpu").init_weights()
    whole = qwen3.Qwen3Model(args)
    whole.load_state_dict(get_model_state_dict(split, options=StateDictOptions(full_state_dict=True)))
    return whole, split, dims


def gathered(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def wrong_gradients(whole, split, rows=2):
    tokens = torch.randint(2048, (rows, 16), generator=torch.Generator().manual_seed(0))
    for model in (whole, split):
        model.zero_grad()
        logits = gathered(model(tokens))
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens.roll(-1, 1).flatten()).backward()
    errors = {}
    for (name, weight), other in zip(whole.named_parameters(), split.parameters(), strict=True):
        error = (gathered(other.grad) - weight.grad).norm() / weight.grad.norm()
        dist.all_reduce(error, dist.ReduceOp.MAX)
        errors[name] = round(error.item(), 3)
    return {name: error for name, error in errors.items() if error > WRONG}


def router_gradient_not_summed():
    whole, split, dims = build("debugmodel_moe", tp=2)
    wrong = wrong_gradients(whole, split)
    assert "layers.0.moe.router.gate.weight" in wrong
    repairs.sum_the_scores_gradient(split, dims.get_mesh("tp"))
    assert not wrong_gradients(whole, split)
    return wrong


def routed_tokens_gradient_not_summed():
    whole, split, dims = build("debugmodel_moe", tp=2, ep=2)
    repairs.sum_the_scores_gradient(split, dims.get_mesh("tp"))
    wrong = wrong_gradients(whole, split)
    assert "layers.0.ffn_norm.weight" in wrong
    # With one row, a rank's share of the tokens happens to be its piece of the sequence.
    assert not wrong_gradients(whole, split, rows=1)
    repairs.sum_the_routed_tokens_gradient(split, dims.get_mesh("tp"))
    assert not wrong_gradients(whole, split)
    return wrong


def tied_weights_in_two_fsdp_groups():
    tokens = torch.zeros(1, 16, dtype=torch.long)
    build("debugmodel", fsdp=2, enable_weight_tying=False)[1](tokens)
    try:
        build("debugmodel", fsdp=2)[1](tokens)
    except ValueError as error:
        if "already managed by another FSDP group" in str(error):
            return str(error)
        raise
    raise AssertionError("the tied model runs")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for confirm in (
        router_gradient_not_summed,
        routed_tokens_gradient_not_summed,
        tied_weights_in_two_fsdp_groups,
    ):
        evidence = confirm()
        if dist.get_rank() == 0:
            print(f"{confirm.__name__}: {evidence}", flush=True)
    dist.destroy_process_group()
