"""Confirms the finds in torch-rules.md with nothing but torch.

    python reports/confirm_torch_rules.py           # the wrong results
    python reports/confirm_torch_rules.py argmax    # one of STALLS, which ends in a traceback

Each find is a program and the layouts of its inputs. It runs on two ranks and on the whole tensors.
A layout is one placement, or two for a mesh of 1 x 2.
"""

import faulthandler
import functools
import os
import sys
import tempfile

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

R, S0, P = Replicate(), Shard(0), Partial()
X = torch.tensor([1.0, 2.0, 3.0, 4.0], dtype=torch.float64)
Y = torch.tensor([4.0, 1.0, -2.0, 2.0], dtype=torch.float64)
MASK = torch.tensor([True, False, False, True])
ORDER = torch.tensor([2, 0, 3, 1])
FIRST_COLUMN = torch.zeros(2, 1, dtype=torch.long)


def gradient_of(number, function):
    def program(*tensors):
        output = function(*(each.requires_grad_(each.is_floating_point()) for each in tensors))
        return torch.autograd.grad(output, tensors[number], torch.ones_like(output))[0]

    return program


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
}
# In the first two, the second rank's shard is empty.
STALLS = {
    "argmax": (lambda x: x.argmax(0), (X.view(1, 4), S0)),
    "amax": (gradient_of(0, lambda x: x.amax(0)), (X.view(1, 4), S0)),
    "flatten": (torch.flatten, (torch.zeros(0, 0, 4), R)),
}


def spread(whole, *placements):
    mesh = mesh_of(len(placements))
    if placements[-1] != P:
        return distribute_tensor(whole.clone(), mesh, placements)
    other = torch.full_like(whole, -7.5)
    return DTensor.from_local(other if dist.get_rank() else whole - other, mesh, placements)


@functools.cache
def mesh_of(axes):
    return init_device_mesh("cpu", (1, 2)[-axes:])


def run(rank, folder, stall):
    dist.init_process_group("gloo", store=dist.FileStore(f"{folder}/store", 2), rank=rank, world_size=2)
    if stall:
        faulthandler.dump_traceback_later(20, exit=True)
    for name, (program, *inputs) in [(stall, STALLS[stall])] if stall else FINDS.items():
        expected = program(*(whole.clone() for whole, *_ in inputs))
        found = program(*(spread(*each) for each in inputs))
        found = found.full_tensor() if isinstance(found, DTensor) else found
        agrees = found.shape == expected.shape and torch.allclose(
            found.double(), expected.double(), equal_nan=True
        )
        if rank == 0:
            print(f"{'agrees' if agrees else 'WRONG '} {name}: {found.tolist()}, unsplit {expected.tolist()}")
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run, (folder, sys.argv[1] if sys.argv[1:] else None), nprocs=2)
