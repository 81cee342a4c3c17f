"""The same steps on the CPU and, where there are GPUs, on those. For them torchrun runs this file."""

import copy
import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.tensor import DTensor

from hyper_parallel import build_mesh, clip_grad_norm_, from_config, parallelize, train_step
from tests.models import mesh_of, small_model
from tests.running import ROOT, environment

SETUPS = {
    2: [
        ("dp=2", {}),
        ("fsdp=2", {"cpu_offload": True}),
        ("tp=2", {"sp": True}),
        ("tp=2", {"mixed_precision": "bfloat16"}),
        ("cp=2", {}),
        ("cp=2", {"cp_ring": True}),
        ("pp=2", {"cpu_offload": True}),
    ],
    4: [("pp=4", {}), ("fsdp=2,tp=2", {"mixed_precision": "bfloat16", "cpu_offload": True})],
}


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).cpu()


def compare_steps(device):
    """Beside one process on the CPU. The rows are padded, and longer than a tile of cp's mask."""
    reference = small_model(tie_word_embeddings=True, num_hidden_layers=4).float().train()
    ids, mask = (torch.arange(1100).view(2, 550) * 7) % 96, torch.arange(550) < torch.tensor([[550], [500]])
    batch = {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}
    plain = copy.deepcopy(reference)
    (expected := reference(**batch).loss).backward()
    norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.1)
    for mesh, options in SETUPS[dist.get_world_size()]:
        model = parallelize(copy.deepcopy(plain), mesh_of(mesh), **options)
        home = "cpu" if options.get("cpu_offload") else device.type
        assert {weight.device.type for weight in model.parameters()} == {home}
        bound = 0.1 if "mixed_precision" in options else 1e-4
        loss = train_step(model, {name: each.to(device) for name, each in batch.items()})
        assert loss.item() == pytest.approx(expected.item(), rel=bound / 10), (mesh, options)
        assert clip_grad_norm_(model, 0.1).item() == pytest.approx(norm.item(), rel=bound), (mesh, options)
        for name, weight in model.named_parameters():
            wanted = reference.get_parameter(name).grad
            assert (whole(weight.grad) - wanted).norm() <= bound * wanted.norm(), (mesh, options, name)


def start_a_model_larger_than_its_share(device):
    fields = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 16, "vocab_size": 96}
    config = transformers.Qwen3Config(num_attention_heads=4, num_key_value_heads=4, **fields)
    plain, mesh = transformers.Qwen3ForCausalLM(config), mesh_of(f"fsdp={dist.get_world_size()}")
    size = sum(weight.nbytes for weight in plain.parameters())
    for start in (lambda: parallelize(plain, mesh), lambda: from_config(config, mesh)):
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        start()
        assert torch.cuda.max_memory_allocated(device) - before < size * (1 / mesh.size() + 0.2)


def test_on_the_cpu(ranks):
    ranks(2).run(compare_steps, torch.device("cpu"))


@pytest.mark.parametrize(("size", "group"), [(2, "build_mesh's"), (2, "own"), (4, "build_mesh's")])
def test_on_gpus(size, group):
    if torch.cuda.device_count() < size:
        pytest.skip(f"needs {size} CUDA devices")
    launcher = f"torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node {size}"
    command = [sys.executable, "-m", *launcher.split(), __file__, group]
    variables = environment(PYTHONPATH=str(ROOT), GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    ended = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=600)
    assert ended.returncode == 0, ended.stdout + ended.stderr


if __name__ == "__main__":
    if sys.argv[1] == "own":
        torch.cuda.init()  # after which `DeviceMesh` would leave every rank on the first device
        dist.init_process_group("cpu:gloo,cuda:nccl")
    assert build_mesh(f"dp={os.environ['WORLD_SIZE']}").device_type == "cuda"
    own = torch.device("cuda", torch.cuda.current_device())
    assert own.index == int(os.environ["LOCAL_RANK"])
    start_a_model_larger_than_its_share(own)
    compare_steps(own)
    dist.destroy_process_group()
