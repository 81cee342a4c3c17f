"""A training step at tp=2, beside transformers' own TP and torch's `parallelize_module`.

    torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 benchmarks/training_step.py [--profile]

A step is the forward pass with a loss, the backward pass and an SGD update. The sides take turns, so a change
in the machine's load moves all of them. Each rank has one thread.
"""

import argparse
import copy
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers.distributed import DistributedConfig

import hyper_parallel

CONFIG = {
    "num_hidden_layers": 8,
    "hidden_size": 512,
    "intermediate_size": 1536,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 64,
}
ROWS, LENGTH = 2, 128
PEERS = ("transformers", "parallelize_module")
Step = Callable[[], Tensor]


def with_transformers(model: Any) -> Any:
    with tempfile.TemporaryDirectory() as own:
        folder = [own]
        dist.broadcast_object_list(folder)
        model.save_pretrained(folder[0])
        dist.barrier()
        config = DistributedConfig(tp_size=dist.get_world_size())
        loaded = type(model).from_pretrained(folder[0], distributed_config=config)
        dist.barrier()
    return loaded


def with_parallelize_module(model: Any, mesh: DeviceMesh) -> Any:
    """The usual plan. It leaves the q/k norms' gradients unsummed, which only saves it time."""
    plan = {
        "model.embed_tokens": RowwiseParallel(input_layouts=Replicate()),
        "lm_head": ColwiseParallel(output_layouts=Replicate()),
        **{f"model.layers.*.self_attn.{name}_proj": ColwiseParallel() for name in "qkv"},
        "model.layers.*.self_attn.o_proj": RowwiseParallel(),
        **{f"model.layers.*.mlp.{name}_proj": ColwiseParallel() for name in ("gate", "up")},
        "model.layers.*.mlp.down_proj": RowwiseParallel(),
    }
    return parallelize_module(model, mesh, plan)


def stepper(model: Any, batch: dict[str, Any], *, own_step: bool = False) -> Step:
    optimizer = torch.optim.SGD(model.train().parameters(), lr=1e-3)

    def step() -> Tensor:
        if own_step:
            loss = hyper_parallel.train_step(model, batch)
        else:
            loss = model(**batch).loss
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def milliseconds(step: Step) -> float:
    dist.barrier()
    start = time.perf_counter()
    step()
    dist.barrier()
    return (time.perf_counter() - start) * 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--vocab-size", type=int, default=8192)
    parser.add_argument("--profile", action="store_true", help="show where train_step's time goes")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    transformers.logging.disable_progress_bar()
    dist.init_process_group("gloo")
    mesh = hyper_parallel.build_mesh(f"tp={dist.get_world_size()}")
    plain = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**CONFIG, vocab_size=arguments.vocab_size))
    ids = torch.randint(arguments.vocab_size, (ROWS, LENGTH))
    batch = {"input_ids": ids, "labels": ids, "use_cache": False}
    steps = {
        "transformers": stepper(with_transformers(plain), batch),
        "parallelize_module": stepper(with_parallelize_module(copy.deepcopy(plain), mesh), batch),
        "hyper_parallel, labels=": stepper(hyper_parallel.parallelize(copy.deepcopy(plain), mesh), batch),
        "hyper_parallel.train_step": stepper(hyper_parallel.parallelize(plain, mesh), batch, own_step=True),
    }
    for _ in range(2):  # the warm-up shows that all sides do the same work
        losses = torch.stack([step() for step in steps.values()])
        torch.testing.assert_close(losses, losses[:1].expand_as(losses), rtol=1e-4, atol=0)
    rounds = [{name: milliseconds(step) for name, step in steps.items()} for _ in range(arguments.rounds)]
    medians = {name: statistics.median(times[name] for times in rounds) for name in steps}
    peer = min(PEERS, key=medians.__getitem__)
    lines = [f"{'':28}{'ms':>6}  speed beside {peer}: median (quartiles) of the rounds"]
    for name, median in medians.items():
        low, middle, high = statistics.quantiles(times[peer] / times[name] for times in rounds)
        lines.append(f"{name:28}{median:6.0f}  {middle:.2f} ({low:.2f} to {high:.2f})")
    if arguments.profile:
        with torch.profiler.profile() as profile:
            steps["hyper_parallel.train_step"]()
        lines.append(profile.key_averages().table(sort_by="self_cpu_time_total", row_limit=25))
    if dist.get_rank() == 0:
        print("\n".join(lines))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
