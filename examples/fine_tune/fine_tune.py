"""Fine-tunes a language model on any mesh, and resumes on any other.

    torchrun --nproc-per-node 2 fine_tune.py --mesh tp=2 --steps 2 --checkpoint run
    torchrun --nproc-per-node 2 fine_tune.py --mesh fsdp=2 --steps 4 --checkpoint run --export tuned

Without --mesh it runs plain transformers in one process, and prints the losses that every mesh must follow.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import transformers
from torch import Tensor

import hyper_parallel

MAX_NORM = 1.0


def train_in_parallel(arguments: argparse.Namespace) -> None:
    mesh = hyper_parallel.build_mesh(arguments.mesh)
    model = hyper_parallel.from_pretrained(arguments.model, mesh, dtype="float32").train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=arguments.lr)
    done = 0
    if arguments.checkpoint and (arguments.checkpoint / "hyper_parallel_checkpoint.json").exists():
        done = hyper_parallel.load_checkpoint(arguments.checkpoint, model, optimizer)["step"]

    # Ranks that differ on dp or fsdp take other rows. All others take the same.
    shard, shards = 0, 1
    for axis in ("dp", "fsdp"):
        if axis in mesh.mesh_dim_names:
            shard, shards = shard * mesh[axis].size() + mesh.get_local_rank(axis), shards * mesh[axis].size()
    if arguments.rows % shards:
        raise SystemExit(f"--rows {arguments.rows} is no multiple of dp x fsdp = {shards}")

    for step, rows in steps(arguments, done):
        batches = [{"input_ids": ids, "labels": ids} for ids in rows[shard::shards].chunk(2)]
        loss = hyper_parallel.train_step(model, batches)
        norm = hyper_parallel.clip_grad_norm_(model, MAX_NORM)
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            report(step, loss, norm)
        if arguments.checkpoint and (step % arguments.save_every == 0 or step == arguments.steps):
            hyper_parallel.save_checkpoint(arguments.checkpoint, model, optimizer, extra={"step": step})

    if arguments.export:
        hyper_parallel.save_pretrained(model, arguments.export)
        if dist.get_rank() == 0:
            transformers.AutoTokenizer.from_pretrained(arguments.model).save_pretrained(arguments.export)
    dist.destroy_process_group()


def train_alone(arguments: argparse.Namespace) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype="float32").train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=arguments.lr)
    for step, rows in steps(arguments, 0):
        loss = model(input_ids=rows, labels=rows, use_cache=False).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        optimizer.step()
        optimizer.zero_grad()
        report(step, loss, norm)
    if arguments.export:
        model.save_pretrained(arguments.export)
        transformers.AutoTokenizer.from_pretrained(arguments.model).save_pretrained(arguments.export)


def steps(arguments: argparse.Namespace, done: int) -> Iterator[tuple[int, Tensor]]:
    """Each step's rows depend only on its number, so a resumed run needs no state of a data loader."""
    text = arguments.text.read_text("utf-8") if arguments.text else " ".join(topics["specialnames"].split())
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    if len(tokens) < arguments.length:
        raise SystemExit(f"the text has {len(tokens)} tokens, fewer than --length {arguments.length}")
    windows = tokens.unfold(0, arguments.length, 1)
    for step in range(done + 1, arguments.steps + 1):
        generator = torch.Generator().manual_seed(step)
        yield step, windows[torch.randint(len(windows), (arguments.rows,), generator=generator)]


def report(step: int, loss: Tensor, norm: Tensor) -> None:
    print(f"step {step}: loss {loss.item():.6f}, gradient norm {norm.item():.5f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a folder or a hub id")
    parser.add_argument("--text", type=Path, help="by default a chapter of Python's own manual")
    parser.add_argument("--mesh", help="such as tp=2 or pp=2,fsdp=2")
    parser.add_argument("--steps", type=int, default=6, help="the step to stop after")
    parser.add_argument("--rows", type=int, default=4, help="in a step, on all ranks together")
    parser.add_argument("--length", type=int, default=32)
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--checkpoint", type=Path, help="a folder to resume from and to save in")
    parser.add_argument("--save-every", type=int, default=100)
    parser.add_argument("--export", type=Path, help="a folder for the result, as plain transformers loads it")
    arguments = parser.parse_args()
    if arguments.checkpoint and not arguments.mesh:
        parser.error("--checkpoint needs --mesh")
    transformers.logging.disable_progress_bar()
    (train_in_parallel if arguments.mesh else train_alone)(arguments)


if __name__ == "__main__":
    main()
