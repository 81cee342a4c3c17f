"""What the benchmarks on gloo ranks share. The sides take turns, so a change in load moves all."""

import statistics
import tempfile
import time
from collections.abc import Callable, Collection, Mapping
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from transformers.distributed import DistributedConfig

import hyper_parallel

QWEN3 = {
    "num_hidden_layers": 8,
    "hidden_size": 512,
    "intermediate_size": 1536,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 64,
}


def start() -> DeviceMesh:
    """A tp mesh of all ranks, each with one thread."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    transformers.logging.disable_progress_bar()
    dist.init_process_group("gloo")
    return hyper_parallel.build_mesh(f"tp={dist.get_world_size()}")


def with_transformers(model: Any, **sizes: int) -> Any:
    """`sizes` are those of a DistributedConfig. Without any, tp has all ranks."""
    with tempfile.TemporaryDirectory() as own:
        folder = [own]
        dist.broadcast_object_list(folder)
        model.save_pretrained(folder[0])
        dist.barrier()
        config = DistributedConfig(**sizes or {"tp_size": dist.get_world_size()})
        loaded = type(model).from_pretrained(folder[0], distributed_config=config)
        dist.barrier()
    return loaded


def compare(
    sides: Mapping[str, Callable[[], object]], peers: Collection[str], rounds: int, per: int = 1
) -> None:
    """Prints each side's time, divided by `per`, and its speed beside the fastest peer."""
    times = [{name: _milliseconds(run) / per for name, run in sides.items()} for _ in range(rounds)]
    medians = {name: statistics.median(each[name] for each in times) for name in sides}
    peer = min(peers, key=medians.__getitem__)
    show(f"{'':28}{'ms':>6}  speed beside {peer}: median (quartiles) of the rounds")
    for name, median in medians.items():
        low, middle, high = statistics.quantiles(each[peer] / each[name] for each in times)
        show(f"{name:28}{median:6.1f}  {middle:.2f} ({low:.2f} to {high:.2f})")


def peak_mebibytes(model: nn.Module, run: Callable[[], object]) -> float:
    """The most that a rank's tensors take: the model's weights, and what `run` allocates."""
    with torch.profiler.profile(profile_memory=True) as profile:
        run()
    changes = [each for each in profile.profiler.kineto_results.events() if each.name() == "[memory]"]
    changes.sort(key=lambda each: each.start_ns())
    held = sum((each.to_local() if isinstance(each, DTensor) else each).nbytes for each in model.parameters())
    peak = torch.tensor(max(accumulate((each.nbytes() for each in changes), initial=held)))
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    return peak.item() / 2**20


def show(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def _milliseconds(run: Callable[[], object]) -> float:
    dist.barrier()
    started = time.perf_counter()
    run()
    dist.barrier()
    return (time.perf_counter() - started) * 1e3
