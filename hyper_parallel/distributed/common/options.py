"""What a caller chooses beside the mesh."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist

from hyper_parallel.core.mesh import AXES
from hyper_parallel.distributed.common.topology import Topology

_COMPUTE_DTYPES: dict[object, torch.dtype] = {
    **dict.fromkeys(("bfloat16", "bf16", torch.bfloat16), torch.bfloat16),
    **dict.fromkeys(("float16", "fp16", torch.float16), torch.float16),
}


@dataclass(frozen=True)
class Options:
    ep: int = 1
    sp: bool = False
    encoder_cp: int = 1
    validate: bool = False
    cp_ring: bool = False
    pp_layers: Sequence[int] | None = None
    mixed_precision: str | torch.dtype | None = None
    cpu_offload: bool = False

    @property
    def compute_dtype(self) -> torch.dtype | None:
        return _COMPUTE_DTYPES.get(self.mixed_precision)

    @property
    def needs_fully_shard(self) -> bool:
        """Both options are its policies, so with them it manages the weights on any mesh."""
        return bool(self.mixed_precision or self.cpu_offload)

    def check(self, topology: Topology) -> None:
        if self.mixed_precision not in (None, *_COMPUTE_DTYPES):
            raise ValueError(f"mixed_precision={self.mixed_precision!r} is not 'bfloat16', 'float16' or None")
        if self.cpu_offload not in (True, False):
            raise ValueError(f"cpu_offload={self.cpu_offload!r} is not True or False")
        if self.cpu_offload and "cpu:" not in (backends := dist.get_backend_config()):
            raise ValueError(
                f"cpu_offload=True keeps gradients on the CPU, which a process group of {backends} can't "
                f"reduce; let build_mesh start the group, or start it with the back end 'cpu:gloo,{backends}'"
            )
        for name in ("ep", "encoder_cp"):
            if not _is_count(getattr(self, name)):
                raise ValueError(f"{name}={getattr(self, name)!r} is not a whole number above 0")
        if self.sp not in (True, False, None):
            raise ValueError(f"sp={self.sp!r} is not True or False; it cuts the sequence over tp's ranks")
        if (ranks := topology.size("fsdp", "cp", "tp")) % self.ep:
            raise ValueError(f"ep={self.ep} does not divide fsdp x cp x tp = {ranks}")
        if self.pp_layers is not None and not (
            isinstance(self.pp_layers, Sequence) and all(map(_is_count, self.pp_layers))
        ):
            raise ValueError(f"pp_layers={self.pp_layers!r} is not a list of whole numbers above 0")
        if (ranks := topology.size("cp", "tp")) % self.encoder_cp:
            raise ValueError(f"encoder_cp={self.encoder_cp} does not divide cp x tp = {ranks}")

    def sizes(self, topology: Topology) -> dict[str, int]:
        """Of each axis, and of each option that groups ranks."""
        options = {"ep": self.ep, "encoder_cp": self.encoder_cp, "sp": topology.size("tp") if self.sp else 1}
        return {axis: topology.size(axis) for axis in AXES} | options


def _is_count(value: object) -> bool:
    return isinstance(value, int) and value > 0
