"""Calls `fully_shard` with the options' policies, and brings the weights to the device a unit at a time."""

from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from hyper_parallel.core.shard.dtensors import shard_of, with_shard
from hyper_parallel.distributed.common.options import Options
from hyper_parallel.distributed.data_parallel.cpu_collectives import use_cpu_collectives


class Sharder:
    """Under mixed precision, the modules `in_float32` are units of their own, whose weights are not cast."""

    def __init__(self, options: Options, device: torch.device, in_float32: Collection[nn.Module]) -> None:
        self._dtype, self.offloads, self._device = options.compute_dtype, options.cpu_offload, device
        self.in_float32 = set(in_float32)

    def shard(self, unit: nn.Module, mesh: DeviceMesh, **options: Any) -> None:
        if self._dtype:
            # A cast of all inputs would round float labels, and make a mask's least value infinite.
            gathered = None if unit in self.in_float32 else self._dtype
            options["mp_policy"] = MixedPrecisionPolicy(gathered, torch.float32, cast_forward_inputs=False)
        if self.offloads:
            options["offload_policy"] = CPUOffloadPolicy(pin_memory=self._device.type != "cpu")
        self.place(unit)
        scalars = {weight for weight in unit.parameters() if not (weight.ndim or isinstance(weight, DTensor))}
        options["ignored_params"] = scalars.union(options.get("ignored_params", ()))
        # The root too, or after a call without a backward pass its parameters would be other objects.
        fully_shard(unit, mesh=mesh, reshard_after_forward=True, **options)
        if mesh.device_type == "cpu":
            use_cpu_collectives(unit)

    @torch.no_grad()
    def place(self, module: nn.Module) -> None:
        """Moves the weights that no unit has taken yet, and widens those that mixed precision trains."""
        for weight in _outside_units(module):
            is_master = self._dtype and weight.requires_grad
            dtype = torch.promote_types(weight.dtype, torch.float32) if is_master else weight.dtype
            device = weight.device if weight.is_meta else self._device
            if (dtype, device) == (weight.dtype, weight.device):
                continue
            if isinstance(weight, DTensor):
                local = shard_of(weight).to(device, dtype)
                like: Any = torch.empty_like(weight, dtype=dtype, device="meta")
                moved = nn.Parameter(with_shard(like, local, weight.placements), weight.requires_grad)
                vars(moved).update(vars(weight))
                torch.utils.swap_tensors(weight, moved)  # the object stays, since ties refer to it
            else:
                weight.data = weight.to(device, dtype)


def _outside_units(module: nn.Module) -> Iterator[nn.Parameter]:
    if not isinstance(module, FSDPModule):
        yield from module.parameters(recurse=False)
        for child in module.children():
            yield from _outside_units(child)
