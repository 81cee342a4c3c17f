"""What a cached dispatch costs under `strict_layouts()`, beside DTensor's own on the same ops.

    python benchmarks/dispatch.py [--profile]

The tensors are tiny, so nearly all the time is dispatch. One rank is enough: neither side communicates in
these layouts. Times are the process's CPU time, and the two sides take turns, so other load moves both.
"""

import argparse
import contextlib
import cProfile
import os
import pstats
import statistics
import sys
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Placement, Replicate, Shard, distribute_tensor
from torch.nn import functional

from hyper_parallel import strict_layouts

MODES = ("no gradients", "forward, tracked", "forward and backward")
Program = Callable[[], Tensor]


def programs(tracked: bool) -> dict[str, Program]:
    mesh = init_device_mesh("cpu", (1,))

    def tensor(placement: Placement, *shape: int) -> Tensor:
        return distribute_tensor(torch.randn(shape), mesh, [placement]).requires_grad_(tracked)

    x, y, heads = tensor(Shard(0), 4, 8), tensor(Shard(0), 4, 8), tensor(Shard(1), 1, 2, 4, 8)
    whole, weight = tensor(Replicate(), 4, 8), tensor(Shard(0), 8, 8)
    return {
        "add": lambda: x + y,
        "mul by a number": lambda: x * 2.0,
        "silu": lambda: functional.silu(x),
        "linear": lambda: functional.linear(whole, weight),
        "matmul": lambda: heads @ heads.mT,
        "sum": lambda: x.sum(-1),
        "softmax": lambda: x.softmax(-1),
        "view": lambda: x.view(4, 2, 4),
        "transpose": lambda: heads.transpose(1, 2),
        "slice": lambda: x[..., :4],
        "cat": lambda: torch.cat((x, y), dim=-1),
    }


def with_backward(program: Program) -> Program:
    incoming = torch.ones_like(program())
    return lambda: program().backward(incoming)


def microseconds(program: Program, strict: bool, calls: int) -> float:
    with strict_layouts() if strict else contextlib.nullcontext():
        started = time.process_time()
        for _ in range(calls):
            program()
        return (time.process_time() - started) / calls * 1e6


def compare(program: Program, rounds: int, calls: int) -> tuple[float, float]:
    """The medians for DTensor and for the rules. The first round only fills the caches."""
    turns = [[microseconds(program, strict, calls) for strict in (False, True)] for _ in range(rounds + 1)]
    native, ruled = map(statistics.median, zip(*turns[1:], strict=True))
    return native, ruled


def print_table(rounds: int, calls: int) -> None:
    forward = programs(tracked=True)
    columns = [
        programs(tracked=False),
        forward,
        {name: with_backward(each) for name, each in forward.items()},
    ]
    print(f"torch {torch.__version__}; CPU microseconds a call, as rules / DTensor = ratio\n")
    print(f"| Op | {' | '.join(MODES)} |\n|---|---|---|---|")
    ratios = []
    for name in forward:
        row = [compare(column[name], rounds, calls) for column in columns]
        ratios.append([ruled / native for native, ruled in row])
        cells = [f"{ruled:.1f} / {native:.1f} = {ruled / native:.2f}" for native, ruled in row]
        print(f"| {name} | {' | '.join(cells)} |")
    means = [f"{statistics.geometric_mean(column):.2f}" for column in zip(*ratios, strict=True)]
    print(f"| geometric mean | {' | '.join(means)} |")


def print_profile(calls: int) -> None:
    program = programs(tracked=True)["add"]
    microseconds(program, strict=True, calls=1)
    with cProfile.Profile() as profile:
        microseconds(program, strict=True, calls=calls)
    pstats.Stats(profile).strip_dirs().sort_stats("cumulative").print_stats(16)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--calls", type=int, default=200)
    parser.add_argument("--profile", action="store_true", help="profile a tracked add instead")
    options = parser.parse_args()
    torch.set_num_threads(1)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    if options.profile:
        print_profile(options.rounds * options.calls)
    else:
        print_table(options.rounds, options.calls)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
