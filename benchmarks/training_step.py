"""A training step's time and peak memory, beside transformers' own parallelism and plain torch's.

    torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 benchmarks/training_step.py [PART ...]

A step is the forward pass with a loss, the backward pass and an SGD update. With no PART, all are run.
"""

import argparse
import copy
from collections.abc import Callable
from typing import Any

import peft
import torch
import torch.distributed as dist
import transformers
from side_by_side import QWEN3, compare, peak_mebibytes, show, start, with_transformers
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import hyper_parallel

ROWS, LENGTH, VOCABULARY = 2, 128, 8192
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 384}
LABELS, OWN_STEP = "hyper_parallel, labels=", "hyper_parallel.train_step"
# By a part's name: the axis of the mesh, and whether the model has experts or an adapter.
PARTS = {
    "tp": ("tp", None),
    "fsdp": ("fsdp", None),
    "ep": ("fsdp", "experts"),
    "lora-tp": ("tp", "adapter"),
    "lora-fsdp": ("fsdp", "adapter"),
}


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


def with_fully_shard(model: Any, mesh: DeviceMesh) -> Any:
    for layer in model.get_decoder().layers:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def with_lora(model: Any) -> Any:
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear"))


def models_for(axis: str, extra: str | None) -> dict[str, Any]:
    ranks = dist.get_world_size()
    mesh, ep = hyper_parallel.build_mesh(f"{axis}={ranks}"), ranks if extra == "experts" else 1
    kind, fields = ("qwen3_moe", QWEN3 | EXPERTS) if extra == "experts" else ("qwen3", QWEN3)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **fields, vocab_size=VOCABULARY)
    plain = transformers.AutoModelForCausalLM.from_config(config)
    adapted = with_lora if extra == "adapter" else lambda model: model
    models = {"transformers": adapted(with_transformers(plain, **{f"{axis}_size": ranks}, ep_size=ep))}
    if axis == "fsdp":
        models["fully_shard"] = with_fully_shard(adapted(copy.deepcopy(plain)), mesh)
    elif extra is None:  # torch's styles take no adapters
        models["parallelize_module"] = with_parallelize_module(copy.deepcopy(plain), mesh)
    ours = (adapted(hyper_parallel.parallelize(copy.deepcopy(plain), mesh, ep=ep)) for _ in range(2))
    return models | dict(zip((LABELS, OWN_STEP), ours, strict=True))


def stepper(model: Any, batch: dict[str, Any], *, own_step: bool) -> Callable[[], Tensor]:
    optimizer = torch.optim.SGD([each for each in model.train().parameters() if each.requires_grad], lr=1e-3)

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


def measure(part: str, arguments: argparse.Namespace) -> None:
    axis, extra = PARTS[part]
    models = models_for(axis, extra)
    rows = torch.Generator().manual_seed(dist.get_rank() if axis == "fsdp" else 0)
    ids = torch.randint(VOCABULARY, (ROWS, LENGTH), generator=rows)
    batch = {"input_ids": ids, "labels": ids, "use_cache": False}
    steps = {name: stepper(model, batch, own_step=name == OWN_STEP) for name, model in models.items()}
    for _ in range(2):  # the warm-up shows that all sides do the same work
        dist.all_reduce(losses := torch.stack([step() for step in steps.values()]))
        torch.testing.assert_close(losses, losses[:1].expand_as(losses), rtol=1e-3, atol=0)
    show(f"\n{part}")
    compare(steps, steps.keys() - {LABELS, OWN_STEP}, arguments.rounds)
    for name, step in steps.items():
        show(f"{name:28}{peak_mebibytes(models[name], step):6.0f} MiB at the peak")
    for name in (LABELS, OWN_STEP) if arguments.profile else ():
        with torch.profiler.profile() as profile:
            steps[name]()
        show(f"{name}\n{profile.key_averages().table(sort_by='self_cpu_time_total', row_limit=15)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--profile", action="store_true", help="show where the library's time goes")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {', '.join(sorted(unknown))}")
    start()
    for part in arguments.parts or PARTS:
        measure(part, arguments)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
