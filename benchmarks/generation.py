"""Greedy decoding at tp=2, beside transformers' own TP and a single process. Times are for one token.

torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 benchmarks/generation.py
"""

import argparse
import copy
from functools import partial

import torch
import torch.distributed as dist
import transformers
from side_by_side import QWEN3, compare, start, with_transformers

import hyper_parallel

PROMPT, TOKENS = 16, 32


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=7)
    rounds, mesh = parser.parse_args().rounds, start()
    plain = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**QWEN3, vocab_size=8192)).eval()
    ids, ours = torch.randint(1, 8192, (1, PROMPT)), hyper_parallel.parallelize(copy.deepcopy(plain), mesh)
    settings = {"max_new_tokens": TOKENS, "eos_token_id": None, "pad_token_id": 0}
    alone = partial(plain.generate, ids, **settings)
    sides = {
        "transformers": partial(with_transformers(plain).generate, ids, **settings),
        "model.generate": partial(ours.generate, ids, **settings),
        "hyper_parallel.generate": partial(
            hyper_parallel.generate, ours, ids, hyper_parallel.GenerationConfig(**settings)
        ),
    }
    for name, run in sides.items():  # the warm-up shows that all sides do the same work
        if not run().equal(alone()):
            raise SystemExit(f"{name} gives other tokens")
    sides["a single process"] = alone if dist.get_rank() == 0 else lambda: None
    compare(sides, ["transformers"], rounds, per=TOKENS)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
