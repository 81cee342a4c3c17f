"""A rank's peak memory while it loads a model, beside transformers' own distributed loading. Linux only.

    python benchmarks/loading_memory.py [--model PATH_OR_ID] [--mesh tp=2 ...]

Each row has new processes. The bare interpreter is one that has imported torch, the model's code and
hyper_parallel, and joined the process group. The peak is the resident memory above that, until the rank has
read each of its weights once, since a loader that maps the file pays only then. Mapped pages count.
Without --model, it loads a folder with the shapes of Qwen3-0.6B in bfloat16.
"""

import argparse
import math
import os
import re
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
import transformers
from torch.distributed.tensor import DTensor
from transformers.distributed import DistributedConfig

import hyper_parallel

TARGET = 1.3
MIB = 2**20
CONFIG = {
    "num_hidden_layers": 28,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "tie_word_embeddings": True,
}


def write_model(folder: str) -> None:
    with torch.device("meta"):
        model = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**CONFIG)).bfloat16()
    model.to_empty(device="cpu").tie_weights()
    for weight in model.parameters():
        weight.data.fill_(0.01)
    model.save_pretrained(folder)


def sizes_of(mesh: str) -> dict[str, int]:
    return {axis: int(size) for axis, size in (entry.split("=") for entry in mesh.split(","))}


def load(side: str, path: str, mesh: str) -> Any:
    if side == "hyper_parallel":
        return hyper_parallel.from_pretrained(path, hyper_parallel.build_mesh(mesh, device_type="cpu"))
    sizes: dict[str, Any] = {f"{axis}_size": size for axis, size in sizes_of(mesh).items()}
    config = DistributedConfig(**sizes)
    return transformers.AutoModelForCausalLM.from_pretrained(path, distributed_config=config)


def status(field: str) -> int:
    return int(re.findall(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[0]) * 1024


def measure(rank: int, ranks: int, store: str, side: str, path: str, mesh: str) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(path)
    transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]  # imports the model's code
    dist.init_process_group("gloo", store=dist.FileStore(store, ranks), rank=rank, world_size=ranks)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    bare = status("VmRSS")
    weights = [each.detach() for each in load(side, path, mesh).parameters() if not each.is_meta]
    weights = [each.to_local() if isinstance(each, DTensor) else each for each in weights]
    for weight in weights:
        weight.count_nonzero()
    peak, share = status("VmHWM") - bare, sum(weight.nbytes for weight in weights)
    results: list[Any] = [None] * ranks
    dist.all_gather_object(results, (peak / share, peak, share, bare))
    if rank == 0:
        ratio, peak, share, bare = max(results)
        verdict = "" if side != "hyper_parallel" else "  met" if ratio <= TARGET else "  MISSED"
        figures = f"{bare / MIB:8.0f}{share / MIB:8.0f}{peak / MIB:8.0f}{ratio:8.2f}"
        print(f"{mesh:14}{side:16}{figures}{verdict}", flush=True)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", help="a folder or a hub id")
    parser.add_argument("--mesh", action="append", help="repeatable; by default tp=2, fsdp=2 and pp=2")
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        if not arguments.model:
            write_model(folder)
        print(f"MiB on the rank with the highest ratio of peak to share; the target is {TARGET}")
        print(f"{'':30}{'bare':>8}{'share':>8}{'peak':>8}{'ratio':>8}", flush=True)
        for number, mesh in enumerate(arguments.mesh or ("tp=2", "fsdp=2", "pp=2")):
            ranks, has_peer = math.prod(sizes_of(mesh).values()), sizes_of(mesh).keys() <= {"tp", "fsdp"}
            for side in ("hyper_parallel", "transformers")[: 1 + has_peer]:
                store = f"{folder}/store-{number}-{side}"
                mp.spawn(measure, (ranks, store, side, arguments.model or folder, mesh), nprocs=ranks)


if __name__ == "__main__":
    main()
