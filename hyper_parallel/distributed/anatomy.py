"""The parts of a transformers decoder, found by its structure."""

from dataclasses import dataclass
from typing import Any

from torch import nn


@dataclass(frozen=True)
class Anatomy:
    """`before` and `after` are the modules with parameters that run before and after the layers."""

    decoder: Any
    layers: nn.ModuleList
    before: list[nn.Embedding]
    after: list[nn.Module]
    heads: list[nn.Module]


def anatomy_of(model: Any) -> Anatomy:
    name = type(model).__name__
    if not hasattr(model, "get_decoder"):
        raise NotImplementedError(f"{name} is no transformers model, so only tp can split it")
    decoder = model.get_decoder()
    parts = _with_parameters(decoder)
    stacks = [part for part in parts if isinstance(part, nn.ModuleList)]
    heads = [part for part in _with_parameters(model) if part is not decoder] if decoder is not model else []
    is_plain = decoder is model.base_model and not any(
        list(owner.parameters(recurse=False)) for owner in (model, decoder)
    )
    if len(stacks) != 1 or not is_plain or any(isinstance(head, nn.ModuleList) for head in heads):
        raise NotImplementedError(
            f"{name} is not embeddings, one list of layers, a norm and a head, so only tp can split it"
        )
    others = [part for part in parts if part is not stacks[0]]
    before = [part for part in others if isinstance(part, nn.Embedding)]
    after = [part for part in others if not isinstance(part, nn.Embedding)]
    if len(before) != 1 or len(after) > 1 or any(w.ndim > 1 for part in after for w in part.parameters()):
        raise NotImplementedError(
            f"{name} has more than an embedding and a norm around its layers, so only tp can split it"
        )
    return Anatomy(decoder, stacks[0], before, after, heads)


def _with_parameters(owner: nn.Module) -> list[nn.Module]:
    return [child for child in owner.children() if next(child.parameters(), None) is not None]
