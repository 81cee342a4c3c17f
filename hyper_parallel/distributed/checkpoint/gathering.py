"""Collects the ranks' state dicts into a whole one on the first rank, under transformers' names."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor, nn

from hyper_parallel.distributed.checkpoint.rank_errors import from_all_ranks, on_each_rank, world
from hyper_parallel.distributed.checkpoint.weights import Weights, plain_name, weights_of
from hyper_parallel.distributed.common.state import state_of
from hyper_parallel.distributed.weights.boxes import Box, Part, Parts
from hyper_parallel.distributed.weights.parameters import local_part
from hyper_parallel.distributed.weights.reordered_rows.tensor import parts_of
from hyper_parallel.distributed.weights.weight_maps import without_marks


@dataclass
class _Offer:
    """What a rank can send. `sources` has, for each name that it wants stored, the tensor to store there.

    `held` has the sizes of all its model's tensors, with 0 for a buffer.
    """

    held: dict[str, int] = field(default_factory=dict)
    sources: dict[str, str] = field(default_factory=dict)
    kinds: dict[str, tuple[tuple[int, ...], torch.dtype]] = field(default_factory=dict)
    boxes: list[tuple[str, Box]] = field(default_factory=list)


def collect(model: nn.Module, state_dict: Mapping[str, Tensor] | None) -> tuple[dict[str, Tensor], int]:
    """On the first rank the whole tensors, with tied weights as one, and the model's parameter count."""
    rank = world()[0]
    own, parts = on_each_rank(lambda: _offer(model, state_dict))
    offers = from_all_ranks(own)
    senders = _senders(offers)
    kinds = {name: kind for offer in offers for name, kind in offer.kinds.items()}
    _require_all_stages(offers)

    def allocate() -> dict[str, Tensor]:
        return {name: torch.empty(shape, dtype=dtype, device="cpu") for name, (shape, dtype) in kinds.items()}

    whole = on_each_rank(allocate if rank == 0 else dict)
    state = state_of(model)
    device = state.topology.device if state else next(model.parameters(), torch.empty(0)).device
    for (name, box), sender in senders.items():
        if rank == sender == 0:
            box.of(whole[name]).copy_(parts[name, box].values)
        elif rank == sender:
            dist.send(parts[name, box].values.to(device, kinds[name][1]).contiguous(), 0)
        elif rank == 0:
            received = torch.empty(box.shape, dtype=whole[name].dtype, device=device)
            dist.recv(received, sender)
            box.of(whole[name]).copy_(received)
    sources = {name: source for offer in offers for name, source in offer.sources.items()}
    count = sum({name: size for offer in offers for name, size in offer.held.items()}.values())
    return {name: whole[source] for name, source in sources.items() if whole}, count


def _offer(
    model: nn.Module, state_dict: Mapping[str, Tensor] | None
) -> tuple[_Offer, dict[tuple[str, Box], Part]]:
    state, weights, offer = state_of(model), weights_of(model), _Offer()
    parts: dict[tuple[str, Box], Part] = {}
    if state and 0 not in state.topology.mesh.mesh:  # a mesh of its own, beside the first rank's
        return offer, parts
    for name, tensor in weights.tensors.items():
        for block in weights.blocks[name]:
            offer.held[block.name] = math.prod(block.shape) * isinstance(tensor, nn.Parameter)
    own = {plain_name(key): each for key, each in without_marks(model.state_dict(keep_vars=True)).items()}
    firsts = {tensor: name for name, tensor in weights.tensors.items()}
    for key, tensor in (own if state_dict is None else without_marks(state_dict)).items():
        name = plain_name(key)
        _require_values(key, tensor, own.get(name))
        first = firsts[own[name]] if name in own else name
        if first != name and _is_same_memory(tensor, own[name]):
            offer.sources |= {a: b for a, b in weights.aliases.items() if b in weights.stored_names(first)}
            found, shapes = _stored(weights, first, tensor)
        else:
            found, shapes = _stored(weights, name, tensor)
            offer.sources |= {each: each for each in shapes}
        offer.kinds |= {each: (shape, tensor.dtype) for each, shape in shapes.items()}
        parts |= {(each, part.box): part for each, part in found if (each, part.box) not in parts}
    offer.boxes = list(parts)
    return offer, parts


def _stored(weights: Weights, name: str, tensor: Tensor) -> tuple[Parts, dict[str, tuple[int, ...]]]:
    """A name that this rank's model lacks is another stage's or transformers' own, and stays as it is."""
    if name in weights.blocks:
        return weights.parts(name, tensor), {block.name: block.shape for block in weights.blocks[name]}
    return [(name, part) for part in parts_of(tensor)], {name: tuple(tensor.shape)}


def _require_values(key: str, tensor: Tensor, weight: Tensor | None) -> None:
    if not isinstance(tensor, Tensor):
        raise ValueError(f"state_dict[{key!r}] is a {type(tensor).__name__}, not a tensor")
    if tensor.is_meta:
        raise ValueError(f"{key} is on the meta device")
    if weight is not None and tensor.shape != weight.shape:
        raise ValueError(
            f"state_dict[{key!r}] has the shape {tuple(tensor.shape)}, and the weight {tuple(weight.shape)}; "
            "pass DTensors or whole tensors, not a rank's shards"
        )


def _is_same_memory(first: Tensor, second: Tensor) -> bool:
    return local_part(first.detach()).data_ptr() == local_part(second.detach()).data_ptr()


def _senders(offers: list[_Offer]) -> dict[tuple[str, Box], int]:
    """The first rank that has each box. Refuses a tensor that the boxes don't fill."""
    senders: dict[tuple[str, Box], int] = {}
    lacking = {name: math.prod(shape) for offer in offers for name, (shape, _) in offer.kinds.items()}
    for sender, offer in enumerate(offers):
        for name, box in offer.boxes:
            if lacking[name] > 0 and (name, box) not in senders:
                senders[name, box] = sender
                lacking[name] -= box.size
    if partial := [name for name, count in lacking.items() if count > 0]:
        raise ValueError(f"state_dict has only some shards of {partial[0]}; every rank must pass its own")
    return senders


def _require_all_stages(offers: list[_Offer]) -> None:
    """A state dict may leave weights out, but torch's full one with `cpu_offload` loses whole stages."""
    covered = {name for offer in offers if offer.sources for name in (*offer.held, *offer.kinds)}
    for rank, offer in enumerate(offers):
        if lost := [name for name in offer.held if name not in covered]:
            raise ValueError(
                f"state_dict is empty on rank {rank}, so {lost[0]} would be lost; pass each rank's own"
            )
