"""A rank's peak memory in one training step on a long sequence, as cp grows. Linux only.

    python benchmarks/context_memory.py [--tokens 16000] [--document 2000] [--cp 1 2 4]

The model is a very narrow Qwen3, so that activations and masks are all that counts. Each figure has new
processes, and is the highest rank's resident memory above what it had after a step on a few tokens.
"""

import argparse
import os
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
import transformers
from loading_memory import MIB, status

import hyper_parallel

CONFIG: dict[str, Any] = {
    "num_hidden_layers": 4,
    "hidden_size": 64,
    "intermediate_size": 192,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 16,
    "vocab_size": 256,
}


def batch_of(tokens: int, document: int) -> dict[str, Any]:
    places = torch.arange(tokens)[None]
    ids = places * 7 % CONFIG["vocab_size"]
    return {"input_ids": ids, "labels": ids, "position_ids": places % document, "use_cache": False}


def measure(rank: int, cp: int, store: str, title: str, ring: bool, tokens: int, document: int) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", store=dist.FileStore(store, cp), rank=rank, world_size=cp)
    mesh = hyper_parallel.build_mesh(f"cp={cp}")
    model = hyper_parallel.from_config(transformers.Qwen3Config(**CONFIG), mesh, seed=0, cp_ring=ring)
    hyper_parallel.train_step(model, batch_of(64, 16))
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = status("VmRSS")
    loss = hyper_parallel.train_step(model, batch_of(tokens, document))
    peak = torch.tensor(status("VmHWM") - before)
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    if rank == 0:
        print(f"{title:28}{cp:4}{peak.item() / MIB:8.0f}{loss.item():12.6f}", flush=True)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tokens", type=int, default=16_000)
    parser.add_argument("--document", type=int, default=2_000, help="tokens of each packed document")
    parser.add_argument("--cp", type=int, nargs="+", default=[1, 2, 4])
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    transformers.MODEL_FOR_CAUSAL_LM_MAPPING[transformers.Qwen3Config]  # imported once, before the forks
    print(f"{'':28}{'cp':>4}{'MiB':>8}{'loss':>12}", flush=True)
    for title, ring, document in (
        ("one document, all-to-all", False, arguments.tokens),
        ("packed, all-to-all", False, arguments.document),
        ("packed, ring", True, arguments.document),
    ):
        for cp in (cp for cp in arguments.cp if cp > 1 or not ring):
            with tempfile.TemporaryDirectory() as folder:
                settings = (cp, f"{folder}/store", title, ring, arguments.tokens, document)
                mp.start_processes(measure, settings, nprocs=cp, start_method="fork")


if __name__ == "__main__":
    main()
