"""DTensor placements that torch lacks."""

import math

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Partial, Placement


class PendingExtreme(Partial):
    """`Partial("max")` or `Partial("min")` of floats, reduced to NaN wherever a part holds one.

    Gloo's own reduction keeps or drops a NaN by the order of the ranks, so a flag travels with each value.
    """

    def __hash__(self) -> int:
        """Equal to the plain placement, but DTensor's caches must not hand out one for the other."""
        return hash((PendingExtreme.__name__, self.reduce_op))

    def _reduce_value(self, tensor: Tensor, mesh: DeviceMesh, mesh_dim: int) -> Tensor:
        return _unflagged(super()._reduce_value(self._flagged(tensor), mesh, mesh_dim))

    def _reduce_shard_value(
        self, tensor: Tensor, mesh: DeviceMesh, mesh_dim: int, shard_spec: Placement
    ) -> Tensor:
        return _unflagged(super()._reduce_shard_value(self._flagged(tensor), mesh, mesh_dim, shard_spec))

    def _flagged(self, tensor: Tensor) -> Tensor:
        flags = tensor.isnan().to(tensor.dtype)
        return torch.stack((tensor, flags if self.reduce_op == "max" else -flags), dim=-1)


def _unflagged(flagged: Tensor) -> Tensor:
    values, flags = flagged.unbind(-1)
    # DTensor's own casts may carry the placement over to integers.
    return (values.masked_fill(flags != 0, math.nan) if values.is_floating_point() else values).contiguous()
