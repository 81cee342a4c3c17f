"""Joins the logits of a port that leaves them split among its ranks."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from conformance.ports.declaration import LOGITS_DIMS
from conformance.worker import on_rank
from conformance.worker.tensors import plain_copy

# Rows, positions and vocabulary. A classifier's logits have no positions, and must be whole.
_BY_POSITION = 3


def joined(logits: Tensor, split: Mapping[str, str], shape: Sequence[int]) -> Tensor:
    """A gradient reaches only this rank's piece. Padding at the end is cut off."""
    mesh = on_rank.built().case.mesh
    for axis in ("tp", "cp"):  # tp cuts what cp leaves to a rank
        if axis in split and mesh.size(axis) > 1 and logits.ndim == len(shape) == _BY_POSITION:
            group, dim = on_rank.device_mesh(mesh.axes).get_group(axis), LOGITS_DIMS[split[axis]]
            pieces: list[Any] = [None] * group.size()
            dist.all_gather_object(pieces, plain_copy(logits), group)
            if any(piece.shape[dim] != shape[dim] for piece in pieces):
                pieces[group.rank()] = logits
                logits = torch.cat([piece.to(logits.device) for piece in pieces], dim)
                logits = logits.narrow(dim, 0, min(logits.shape[dim], shape[dim]))
    return logits


def way_to_declare(found: Sequence[int], shape: Sequence[int]) -> str:
    """For logits of the wrong shape that may be a rank's piece."""
    cut = [
        name
        for name, dim in LOGITS_DIMS.items()
        if len(found) == len(shape) == _BY_POSITION and found[dim] != shape[dim]
    ]
    if not cut or found[0] != shape[0]:
        return ""
    has_cp = on_rank.built().case.mesh.size("cp") > 1
    entries = ", ".join(f'"{"cp" if name == "sequence" and has_cp else "tp"}": "{name}"' for name in cut)
    return f"\na port whose ranks each return a piece declares split_logits={{{entries}}}"
