"""Writes a split model as a plain transformers folder."""

import math
import os
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from hyper_parallel.distributed.checkpoint.boxes import Box
from hyper_parallel.distributed.checkpoint.together import from_all_ranks, on_each_rank, on_first_rank, world
from hyper_parallel.distributed.checkpoint.weights import weights_of
from hyper_parallel.distributed.parameters import shadowed
from hyper_parallel.distributed.state import state_of
from hyper_parallel.distributed.stored_names import require_a_weight_map


def save_pretrained(model: nn.Module, folder: str | os.PathLike[str], *args: Any, **options: Any) -> None:
    """Writes a folder that plain transformers loads. Every rank calls this.

    The first rank collects the weights in its CPU memory and writes them; the others only send their shards.
    Further arguments (`max_shard_size`) go to transformers' `save_pretrained`.
    """
    inner = on_each_rank(lambda: _transformers_model(model))
    on_each_rank(lambda: require_a_weight_map(inner))
    on_first_rank(lambda: _make(folder))
    weights, parameters = _collect(inner)

    def write() -> None:
        # For the index. A stage would count only its own.
        with shadowed(inner, {"num_parameters": lambda *_, **__: parameters}):
            type(inner).save_pretrained(inner, folder, *args, **{"state_dict": weights, **options})

    on_first_rank(write)


def _transformers_model(model: nn.Module) -> Any:
    for part in model.modules() if isinstance(model, nn.Module) else ():
        if hasattr(type(part), "save_pretrained"):
            return part
    raise ValueError(f"model={type(model).__name__} is no transformers model; see save_checkpoint")


def _make(folder: str | os.PathLike[str]) -> None:
    """Before the weights are sent. Given a file, transformers only logs that it saves nothing."""
    os.makedirs(folder, exist_ok=True)  # noqa: PTH103


def _collect(model: nn.Module) -> tuple[dict[str, Tensor], int]:
    """On the first rank the whole state dict, with tied weights as one tensor, and the parameter count."""
    weights, state, rank = on_each_rank(lambda: weights_of(model)), state_of(model), world()[0]
    originals = weights.originals
    if state and 0 not in state.topology.mesh.mesh:  # a mesh of its own, beside the first rank's
        originals = {}
    parts = on_each_rank(
        lambda: {
            (key, part.box): part
            for name, each in originals.items()
            for key, part in weights.parts(name, each)
        }
    )
    own_kinds = {
        block.name: (block.shape, tensor.dtype, isinstance(tensor, nn.Parameter))
        for name, tensor in originals.items()
        for block in weights.blocks[name]
    }
    senders: dict[tuple[str, Box], int] = {}
    aliases: dict[str, str] = {}
    kinds: dict[str, tuple[tuple[int, ...], torch.dtype, bool]] = {}
    for sender, (offered, its_kinds, its_aliases) in enumerate(
        from_all_ranks((list(parts), own_kinds, weights.aliases))
    ):
        aliases |= its_aliases
        kinds |= its_kinds
        for key in offered:
            senders.setdefault(key, sender)

    def allocate() -> dict[str, Tensor]:
        return {
            name: torch.empty(shape, dtype=dtype, device="cpu") for name, (shape, dtype, _) in kinds.items()
        }

    whole = on_each_rank(allocate if rank == 0 else dict)
    device = state.topology.device if state else next(model.parameters()).device
    for (name, box), sender in senders.items():
        if rank == sender == 0:
            box.of(whole[name]).copy_(parts[name, box].values)
        elif rank == sender:
            dist.send(parts[name, box].values.contiguous(), 0)
        elif rank == 0:
            received = torch.empty(box.shape, dtype=whole[name].dtype, device=device)
            dist.recv(received, sender)
            box.of(whole[name]).copy_(received)
    count = sum(math.prod(shape) for shape, _, is_parameter in kinds.values() if is_parameter)
    return whole | {name: whole[first] for name, first in aliases.items() if whole}, count
