"""Where a replaced module's weights lie in transformers' own tensors, under transformers' own names."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

_MAP, _PROBLEM = "_hyper_parallel_stored", "_hyper_parallel_unmapped"
_OTHER_FORM = "_hyper_parallel_weights_in_another_form"


@dataclass(frozen=True)
class StoredBlock:
    """The source module's tensor `name`, with its first element at the index `at` of a replacement's tensor.

    Further leading entries of `at` stack it. A negative entry leaves its beginning out.
    """

    name: str
    shape: tuple[int, ...]
    at: tuple[int, ...]

    def elements_in(self, shape: Sequence[int]) -> int:
        sides = zip(self.at, (1,) * (len(self.at) - len(self.shape)) + self.shape, shape, strict=True)
        return math.prod(max(0, min(at + own, outer) - max(at, 0)) for at, own, outer in sides)


# By the names in a state dict.
WeightMap = Mapping[str, Sequence[StoredBlock]]


def as_itself(name: str, tensor: Tensor) -> StoredBlock:
    return StoredBlock(name, tuple(tensor.shape), (0,) * tensor.ndim)


def note_replacement(source: nn.Module, replacement: nn.Module) -> nn.Module:
    """Learns the map from the replacement's `weight_map()`, and from the tensors that it took over."""
    theirs = source.state_dict(keep_vars=True)
    declared: WeightMap = getattr(replacement, "weight_map", dict)()
    inner, names = weight_map_of(source), {tensor: name for name, tensor in theirs.items()}
    stored = {name: inner.get(name) or [as_itself(name, tensor)] for name, tensor in theirs.items()}
    own = replacement.state_dict(keep_vars=True)
    if unknown := sorted(declared.keys() - own.keys()):
        raise ValueError(f"weight_map() names {unknown[0]}, which {type(replacement).__name__} lacks")
    # A new tensor under an old name may hold its values in another form, such as transposed.
    is_changed = any(
        name in theirs and tensor not in names and name not in declared and not _same(tensor, theirs[name])
        for name, tensor in own.items()
    )
    found = {
        name: declared.get(name) or stored.get(names.get(tensor, name)) or [as_itself(name, tensor)]
        for name, tensor in own.items()
    }
    if (
        not is_changed
        and _elements(found, own) == _elements(stored, theirs)
        and all(
            sum(_count(block, own[name]) for block in blocks) == own[name].numel()
            for name, blocks in found.items()
        )
    ):
        vars(replacement)[_MAP] = {
            name: blocks for name, blocks in found.items() if list(blocks) != [as_itself(name, own[name])]
        }
    else:
        vars(replacement)[_PROBLEM] = (
            f"{type(replacement).__name__} holds other weights than the {type(source).__name__} that it "
            "replaces, and no weight_map() of its own says how they correspond"
        )
    if is_changed or any(
        name in theirs and own[name].shape == theirs[name].shape and list(blocks) != list(stored[name])
        for name, blocks in found.items()
    ):
        vars(replacement)[_OTHER_FORM] = True
    return replacement.train(source.training)


def _same(first: Tensor, second: Tensor) -> bool:
    return first.is_meta or second.is_meta or first.equal(second.to(first))


def _count(block: StoredBlock, tensor: Tensor) -> int:
    return block.elements_in(tensor.shape) if len(block.shape) <= len(block.at) == tensor.ndim else 0


def _elements(found: WeightMap, tensors: Mapping[str, Tensor]) -> dict[tuple[str, tuple[int, ...]], int]:
    counts: dict[tuple[str, tuple[int, ...]], int] = {}
    for name, blocks in found.items():
        for block in blocks:
            key = block.name, block.shape
            counts[key] = counts.get(key, 0) + _count(block, tensors[name])
    return counts


def weight_map_of(module: nn.Module) -> dict[str, Sequence[StoredBlock]]:
    """Only the tensors that differ from transformers' own."""
    if _MAP in vars(module):
        return dict(vars(module)[_MAP])
    return {
        f"{prefix}.{name}": [replace(block, name=f"{prefix}.{block.name}") for block in blocks]
        for prefix, child in module.named_children()
        for name, blocks in weight_map_of(child).items()
    }


def mark_other_forms(model: nn.Module) -> None:
    """A plain model would take other values under its own names. A key that it lacks makes it complain."""
    for module in model.modules():
        if _OTHER_FORM in vars(module):
            module.register_state_dict_post_hook(_add_mark)
            module.register_load_state_dict_pre_hook(_drop_mark)


def without_marks(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in state_dict.items() if not key.endswith(_OTHER_FORM)}


def _add_mark(module: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    state_dict[prefix + _OTHER_FORM] = torch.ones(())


def _drop_mark(module: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    state_dict.pop(prefix + _OTHER_FORM, None)


def require_a_weight_map(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if _PROBLEM in vars(module):
            raise NotImplementedError(f"{name} has no form in transformers: {vars(module)[_PROBLEM]}")
