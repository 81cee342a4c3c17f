"""All that loading and generated models take from transformers beyond its documented interface."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import torch

from hyper_parallel.distributed.checkpoint.safetensors_files import Stored
from hyper_parallel.distributed.weights.boxes import Box


@dataclass(frozen=True)
class Source:
    """A stored tensor, and the box of a weight that it fills once the dimensions `swapped` change places."""

    stored: Stored
    box: Box
    swapped: tuple[int, int] | None = None

    def read_into(self, target: torch.Tensor, box: Box) -> None:
        """`box` is of the weight."""
        box = box.within(self.box)
        if self.swapped:
            target, box = target.transpose(*self.swapped), box.transposed(*self.swapped)
        self.stored.read_into(target, box)


def find_sources(
    model: Any, stored: Mapping[str, Stored], key_mapping: dict[str, str] | None
) -> dict[str, list[Source]] | None:
    """By the model's names. None if transformers would do more than rename, transpose, stack and join."""
    # Here, since they import all of transformers' modeling code.
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    transforms = get_model_conversion_mapping(model, key_mapping)
    renamings = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, loading.WeightConverter)]
    weights, prefix = model.state_dict(), model.base_model_prefix
    found: dict[str, dict[str | None, list[Stored]]] = defaultdict(lambda: defaultdict(list))
    for key in sorted(stored, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, prefix, weights)
        if name not in weights and key in weights:
            name, pattern = loading.rename_source_key(key, [], [], prefix, weights)
        if name in weights:
            found[name][pattern].append(stored[key])

    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    sources = {}
    for name, by_source in found.items():
        if None in by_source:
            sources[name] = [Source(each, Box.whole(each.shape)) for each in by_source[None]]
        else:
            converter = by_pattern[str(next(iter(by_source)))]
            operations: list[Any] = converter.operations
            kinds = [type(operation) for operation in operations]
            stacks = [loading.MergeModulelist]
            lists = [by_source[each] for each in converter.source_patterns]
            if kinds == [loading.Transpose]:
                sources[name] = [_transposed(each, operations[0], weights[name]) for each in chain(*lists)]
            elif kinds in (stacks, [*stacks, loading.Concatenate]) and operations[0].dim == 0:
                sources[name] = _stacked(lists, operations[-1].dim % weights[name].ndim)
            else:
                return None
        if not _tile(sources[name], Box.whole(weights[name].shape)):
            return None
    return sources


def _transposed(stored: Stored, operation: Any, weight: torch.Tensor) -> Source:
    box = Box.whole(stored.shape)
    # A tensor with other dimensions than its weight's is left for `_tile` to refuse.
    if len(stored.shape) != weight.ndim or (operation.check_dims and stored.shape == weight.shape):
        return Source(stored, box)
    swapped = operation.dim0 % weight.ndim, operation.dim1 % weight.ndim
    return Source(stored, box.transposed(*swapped), swapped)


def _stacked(lists: list[list[Stored]], dim: int) -> list[Source]:
    """Each list is stacked, and the stacks are joined along `dim`."""
    sources: list[Source] = []
    for tensors in lists:
        start = sources[-1].box.ranges[dim].stop if sources else 0
        for index, each in enumerate(tensors):
            box = Box((range(index, index + 1), *map(range, each.shape)))
            box = box.along(dim, range(start + box.ranges[dim].start, start + box.ranges[dim].stop))
            sources.append(Source(replace(each, shape=box.shape), box))
    return sources


def _tile(sources: list[Source], whole: Box) -> bool:
    boxes = [source.box for source in sources]
    fit = all(len(box.ranges) == len(whole.ranges) and box.overlap(whole) == box for box in boxes)
    return fit and sum(box.size for box in boxes) == whole.size


@torch.no_grad()
def compute_unsaved_buffers(model: Any, owner: Any = None) -> None:
    """Gives a model on the meta device its rotary tables and the like, on the CPU, as loading does."""
    owner = model if hasattr(model, "_init_weights") else owner
    unsaved = [name for name in model._non_persistent_buffers_set if getattr(model, name) is not None]
    for name in unsaved:
        setattr(model, name, torch.empty(getattr(model, name).shape, dtype=getattr(model, name).dtype))
    if unsaved:
        owner._init_weights(model)
    for child in model.children():
        compute_unsaved_buffers(child, owner)


def initialise_along(model: Any, name: str) -> None:
    """Runs `_init_weights` on the module `name`, then on each around it, as a model's constructor does."""
    path, owner, calls = name.split(".") if name else [], model, []
    for length in range(len(path) + 1):
        module = model.get_submodule(".".join(path[:length]))
        owner = module if hasattr(module, "_init_weights") else owner
        calls.append((owner, module))
    for owner, module in reversed(calls):
        owner._init_weights(module)


def build_empty(kind: Any, config: Any, **options: Any) -> Any:
    """On the meta device. transformers' own classes have only the method that its auto classes call."""
    with torch.device("meta"):
        return (getattr(kind, "from_config", None) or kind._from_config)(config, **options)


def export_as(model: Any, source: Any) -> None:
    """transformers renames weights for its files by their model's class, and knows no generated one."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import PrefixChange

    usual = get_model_conversion_mapping(source, add_legacy=False)
    loaded_with = getattr(source, "_weight_conversions", None)
    kept = [each for each in usual if not isinstance(each, PrefixChange)]
    model._weight_conversions = kept if loaded_with is None else loaded_with


def initialise_through(kind: Any, stand_in_for: Callable[[Any], Any]) -> None:
    """Makes a model class initialise, for each module, the one that `stand_in_for` gives."""
    usual = kind._init_weights
    kind._init_weights = lambda model, module: usual(model, stand_in_for(module))
