"""A rank's parameters and persistent buffers, under names that are the same on every mesh and recipe."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from hyper_parallel.distributed.pipeline_parallel.stage import stage_of
from hyper_parallel.distributed.weights.boxes import Box, Part, Parts
from hyper_parallel.distributed.weights.reordered_rows.tensor import parts_of
from hyper_parallel.distributed.weights.weight_maps import (
    StoredBlock,
    as_itself,
    weight_map_of,
    without_marks,
)


@dataclass(frozen=True)
class Weights:
    """A tied weight has the first of its names, and `aliases` maps the others to that, as they are stored.

    `copies` are those that this rank holds only as a pipeline's copy of another stage's. `blocks` says which
    stored tensors each is made of.
    """

    tensors: dict[str, Tensor]
    aliases: dict[str, str]
    copies: frozenset[str]
    blocks: dict[str, Sequence[StoredBlock]]

    @property
    def originals(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self.tensors.items() if name not in self.copies}

    def stored_names(self, name: str) -> list[str]:
        return [block.name for block in self.blocks[name]]

    def parts(self, name: str, tensor: Tensor) -> Parts:
        """Views of `tensor`, which is laid out like the weight `name`."""
        return [
            (block.name, found)
            for part in parts_of(tensor)
            for block in self.blocks[name]
            for found in _in(part, block)
        ]


def _in(part: Part, block: StoredBlock) -> Iterator[Part]:
    stacked = len(block.at) - len(block.shape)
    sides = zip(block.at, (1,) * stacked + block.shape, strict=True)
    place = Box(tuple(range(at, at + length) for at, length in sides))
    if (shared := part.box.overlap(place)).size:
        values = shared.within(part.box).of(part.values)[(0,) * stacked]
        yield Part(values, Box(shared.within(place).ranges[stacked:]), block.shape)


def weights_of(model: nn.Module) -> Weights:
    if not isinstance(model, nn.Module):
        raise ValueError(f"model={type(model).__name__} is no nn.Module")
    own_stage = stage_of(model)
    stage = own_stage if own_stage and own_stage.is_last else None
    copied = {stage.model.get_parameter(name): name for name in stage.ties.origins} if stage else {}
    mapped = {
        plain_name(name): [StoredBlock(plain_name(each.name), each.shape, each.at) for each in blocks]
        for name, blocks in weight_map_of(model).items()
    }
    names: dict[Tensor, str] = {}
    aliases: dict[str, str] = {}
    blocks: dict[str, Sequence[StoredBlock]] = {}
    for key, tensor in without_marks(model.state_dict(keep_vars=True)).items():
        if not isinstance(tensor, Tensor):
            raise NotImplementedError(f"the model's state {key} is a {type(tensor).__name__}, not a tensor")
        name = first = plain_name(key)
        if stage and tensor in copied:
            first = name.removesuffix(copied[tensor]) + stage.ties.origins[copied[tensor]]
        first = names.setdefault(tensor, first)
        blocks[first] = mapped.get(first) or [as_itself(first, tensor)]
        if first != name:
            own = mapped.get(name) or [as_itself(name, tensor)]
            aliases |= {alias.name: origin.name for alias, origin in zip(own, blocks[first], strict=True)}
    tensors = {name: tensor for tensor, name in names.items()}
    return Weights(tensors, aliases, frozenset(names[each] for each in copied if each in names), blocks)


def plain_name(name: str) -> str:
    return name.replace("_orig_mod.", "")  # which torch.compile adds
