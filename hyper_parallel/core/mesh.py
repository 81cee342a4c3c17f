"""Device meshes from a short text."""

import math
import os
from collections.abc import Collection

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from hyper_parallel.core.devices import start_rank

AXES = ("pp", "dp", "fsdp", "cp", "tp")
OPTIONS = ("ep", "sp", "encoder_cp")


def build_mesh(spec: str, *, device_type: str | None = None) -> DeviceMesh:
    """A mesh over all ranks from a text such as "tp=2,cp=2", with its axes in the order of `AXES`.

    Starts the default process group from torchrun's variables if there is none, and sets the rank's
    device: the machine's accelerator, or the CPU when there is none, on a Mac, or if the group is gloo's.
    """
    sizes = parse_sizes(spec)
    world_size = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 0))
    needed = math.prod(sizes.values())
    if needed != world_size:
        found = f"there are {world_size}" if world_size else "no process group is running"
        raise ValueError(
            f"spec={spec!r} needs {needed} ranks, but {found}; start with torchrun --nproc-per-node {needed}"
        )
    return init_device_mesh(start_rank(device_type), tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def parse_sizes(spec: str, options: Collection[str] = ()) -> dict[str, int]:
    """The axes in their order, then those of the `options` that the text has. `sp=0` is left out."""
    sizes: dict[str, int] = {}
    for entry in spec.split(","):
        axis, _, size = (part.strip() for part in entry.partition("="))
        if axis in OPTIONS and axis not in options:
            raise ValueError(f"spec={spec!r}: {axis} is no mesh axis; pass it to parallelize as a keyword")
        if axis == "sp":
            if size not in ("0", "1"):
                raise ValueError(f"spec={spec!r}: sp is 0 or 1; it cuts the sequence over the ranks of tp")
        elif axis not in (*AXES, *options) or not size.isdecimal() or int(size) < 1:
            raise ValueError(
                f"spec={spec!r}: {entry!r} is not AXIS=SIZE with an axis of {AXES} and a size above 0"
            )
        if axis in sizes:
            raise ValueError(f"spec={spec!r} names {axis} twice")
        sizes[axis] = int(size)
    return {axis: sizes[axis] for axis in (*AXES, *options) if sizes.get(axis)}
