"""The parts of a transformers decoder, found by its structure."""

from collections.abc import Collection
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


def anatomy_of(model: Any, towers: Collection[nn.Module]) -> Anatomy:
    name = type(model).__name__
    if not hasattr(model, "get_decoder"):
        raise NotImplementedError(f"{name} is no transformers model, so only tp can split it")
    decoder, base = model.get_decoder(), model.base_model
    parts = _with_parameters(decoder)
    stacks = [part for part in parts if isinstance(part, nn.ModuleList)]
    heads = [part for part in _with_parameters(model) if part is not base] if base is not model else []
    is_plain = (decoder is base or {*_with_parameters(base)} == {decoder, *towers}) and not any(
        list(owner.parameters(recurse=False)) for owner in (model, base, decoder)
    )
    if len(stacks) != 1 or not is_plain or any(isinstance(head, nn.ModuleList) for head in heads):
        raise NotImplementedError(
            f"{name} is not embeddings, one list of layers, a norm and a head, so only tp can split it"
        )
    others = [part for part in parts if part is not stacks[0]]
    before = [part for part in others if isinstance(part, nn.Embedding)]
    return Anatomy(decoder, stacks[0], before, [part for part in others if part not in before], heads)


def require_plain_ends(anatomy: Anatomy) -> None:
    """What cuts the layers or the sequence must know what runs around them."""
    weights = (weight for part in anatomy.after for weight in part.parameters())
    if len(anatomy.before) != 1 or len(anatomy.after) > 1 or any(weight.ndim > 1 for weight in weights):
        raise NotImplementedError(
            f"{type(anatomy.decoder).__name__} has more than an embedding and a norm around its layers, "
            "so pp, cp and sp can't split it"
        )


def _with_parameters(owner: nn.Module) -> list[nn.Module]:
    return [child for child in owner.children() if next(child.parameters(), None) is not None]
