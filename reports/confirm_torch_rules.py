"""Confirms the finds in torch-rules.md with nothing but torch.

    python reports/confirm_torch_rules.py           # the wrong results
    python reports/confirm_torch_rules.py argmax    # one of STALLS, which ends in a traceback

Each find is a program and the layouts of its inputs. It runs on two ranks (a few on four) and on the whole
tensors. A layout is one placement, or two for a mesh of 1 x 2.
"""

import faulthandler
import functools
import math
import os
import sys
import tempfile

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.nn import functional

R, S0, S1, P = Replicate(), Shard(0), Shard(1), Partial()
X = torch.tensor([1.0, 2.0, 3.0, 4.0], dtype=torch.float64)
Y = torch.tensor([4.0, 1.0, -2.0, 2.0], dtype=torch.float64)
MATRIX = torch.arange(15.0, dtype=torch.float64).view(5, 3)
MASK = torch.tensor([True, False, False, True])
ORDER = torch.tensor([2, 0, 3, 1])
FIRST_COLUMN = torch.zeros(2, 1, dtype=torch.long)


def gradient_of(number, function):
    def program(*tensors):
        output = function(*(each.requires_grad_(each.is_floating_point()) for each in tensors))
        return torch.autograd.grad(output, tensors[number], torch.ones_like(output))[0]

    return program


def whole_of(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def assign_last(x, row):
    x[-1] = row
    return x


FINDS = {
    "cumsum, dim=-1": (lambda x: x.cumsum(-1), (X, S0)),
    "cumprod, dim=-1": (lambda x: x.cumprod(-1), (X, S0)),
    "setitem": (assign_last, (X.view(4, 1), S0), (Y[:1] * 2, R)),
    "fill_": (lambda x: x.fill_(2), (X, P)),
    "masked_fill_": (lambda x, mask, value: x.masked_fill_(mask, value), (X, P), (MASK, R), (X[0], R)),
    "scatter_add_": (lambda x, index, y: x.scatter_add_(0, index, y), (X, P), (ORDER, R), (Y, R)),
    "index_add_": (lambda x, index, y: x.index_add_(0, index, y), (X, R), (ORDER, R), (Y, P)),
    "index_copy_": (lambda x, index, y: x.index_copy_(0, index, y), (X, R), (ORDER, R), (Y, P)),
    "gather, fewer rows": (lambda x, index: x.gather(1, index), (X.view(4, 1), R), (FIRST_COLUMN, S0)),
    "new_ones": (lambda x: x.new_ones(4), (X, S0, P)),
    "new_full": (lambda x: x.new_full((4,), 3.0), (X, S0, P)),
    "item": (lambda x: torch.tensor(x.item()), (X[2:3], P)),
    "sum, dtype=int64": (lambda x: x.sum(dtype=torch.int64), (X + 0.75, P)),
    "bfloat16": (lambda x: x.bfloat16(), (X / 64, P)),
    "lerp, gradient": (gradient_of(0, torch.lerp), (X, R), (Y, R), (X, P)),
    "addcdiv, gradient": (gradient_of(1, torch.addcdiv), (X, R), (Y, R), (X, P)),
    "amax, gradient": (gradient_of(0, lambda x: whole_of(x.amax())), (X, S0)),
    "amin, gradient": (gradient_of(0, lambda x: whole_of(x.amin())), (Y, S0)),
    "scatter_add, gradient": (
        gradient_of(2, lambda x, index, y: x.scatter_add(1, index, y).square()),
        (MATRIX, R),
        (FIRST_COLUMN, S0),
        (Y[:2].view(2, 1), R),
    ),
    "amax, NaN": (lambda x: x.amax(0), (torch.tensor([[math.nan, 1], [2, math.nan]]), S0)),
    "mse_loss, uneven": (functional.mse_loss, (MATRIX, S0), (MATRIX * 0, S0)),
    "binary_cross_entropy_with_logits, uneven": (
        functional.binary_cross_entropy_with_logits,
        (MATRIX, S0),
        (MATRIX * 0, S0),
    ),
    "smooth_l1_loss, uneven": (functional.smooth_l1_loss, (MATRIX, S0), (MATRIX * 0, S0)),
    "huber_loss, uneven": (functional.huber_loss, (MATRIX, S0), (MATRIX * 0, S0)),
    "mse_loss, gradient": (gradient_of(0, lambda x, y: whole_of(functional.mse_loss(x, y))), (X, S0), (Y, R)),
}
# Where a shard is empty, it is the last rank's.
STALLS = {
    "argmax": (lambda x: x.argmax(0), (X.view(1, 4), S0)),
    "argmin": (lambda x: x.argmin(0), (X.view(1, 4), S0)),
    "amin": (gradient_of(0, lambda x: x.amin(0)), (X.view(1, 4), S0)),
    "amax": (gradient_of(0, lambda x: x.amax(0)), (X.view(1, 4), S0)),
    "flatten": (torch.flatten, (torch.zeros(0, 0, 4), R)),
    "matmul": (torch.matmul, (torch.zeros(1, 0, 5, 5), Shard(3)), (torch.zeros(5, 4), S1)),
    "embedding": (functional.embedding, (ORDER, R), (torch.ones(5, 2), S0)),
    "attention": (
        functional.scaled_dot_product_attention,
        (torch.ones(2, 3, 5, 2), S1, Shard(2)),
        (torch.ones(2, 3, 3, 2), S1, R),
        (torch.ones(2, 3, 3, 3), S1, R),
    ),
}
ON_FOUR_RANKS = ("embedding",)


def spread(whole, *placements):
    mesh = mesh_of(len(placements))
    if placements[-1] != P:
        return distribute_tensor(whole.clone(), mesh, placements)
    other = torch.full_like(whole, -7.5)
    return DTensor.from_local(other if dist.get_rank() else whole - other, mesh, placements)


@functools.cache
def mesh_of(axes):
    return init_device_mesh("cpu", (1, dist.get_world_size())[-axes:])


def run(rank, ranks, folder, stall):
    store = dist.FileStore(f"{folder}/store", ranks)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks)
    if stall:
        faulthandler.dump_traceback_later(20, exit=True)
    for name, (program, *inputs) in [(stall, STALLS[stall])] if stall else FINDS.items():
        expected = program(*(whole.clone() for whole, *_ in inputs))
        found = whole_of(program(*(spread(*each) for each in inputs)))
        agrees = found.shape == expected.shape and torch.allclose(
            found.double(), expected.double(), equal_nan=True
        )
        if rank == 0:
            print(f"{'agrees' if agrees else 'WRONG '} {name}: {found.tolist()}, unsplit {expected.tolist()}")
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    with tempfile.TemporaryDirectory() as folder:
        stall = sys.argv[1] if sys.argv[1:] else None
        ranks = 4 if stall in ON_FOUR_RANKS else 2
        method = "fork" if sys.platform == "linux" else "spawn"
        torch.multiprocessing.start_processes(run, (ranks, folder, stall), ranks, start_method=method)
