"""What a caller chooses beside the mesh."""

from collections.abc import Sequence
from dataclasses import dataclass

from hyper_parallel.core.mesh import AXES
from hyper_parallel.distributed.common.topology import Topology


@dataclass(frozen=True)
class Options:
    ep: int = 1
    sp: bool = False
    encoder_cp: int = 1
    validate: bool = False
    cp_ring: bool = False
    pp_layers: Sequence[int] | None = None

    def check(self, topology: Topology) -> None:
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
