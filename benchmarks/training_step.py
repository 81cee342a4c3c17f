"""A training step at tp=2, beside transformers' own TP and torch's `parallelize_module`.

    torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 benchmarks/training_step.py [--profile]

A step is the forward pass with a loss, the backward pass and an SGD update.
"""

import argparse
import copy
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import transformers
from side_by_side import QWEN3, compare, show, start, with_transformers
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import hyper_parallel

ROWS, LENGTH = 2, 128
PEERS = ("transformers", "parallelize_module")
Step = Callable[[], Tensor]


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--vocab-size", type=int, default=8192)
    parser.add_argument("--profile", action="store_true", help="show where train_step's time goes")
    arguments = parser.parse_args()
    mesh = start()
    plain = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**QWEN3, vocab_size=arguments.vocab_size))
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
    compare(steps, PEERS, arguments.rounds)
    if arguments.profile:
        with torch.profiler.profile() as profile:
            steps["hyper_parallel.train_step"]()
        show(profile.key_averages().table(sort_by="self_cpu_time_total", row_limit=25))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
