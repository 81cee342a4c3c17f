"""The parts of a transformers decoder, found by its structure."""

import dis
import inspect
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from torch import nn


@dataclass(frozen=True)
class Anatomy:
    """`before` and `after` are the modules with parameters that run before and after the layers."""

    decoder: Any
    layers: nn.ModuleList
    before: list[Any]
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
    is_plain = (decoder is base or {*_with_parameters(base)} <= {decoder, *towers}) and not any(
        list(owner.parameters(recurse=False)) for owner in (model, base, decoder)
    )
    if len(stacks) != 1 or not is_plain or any(isinstance(head, nn.ModuleList) for head in heads):
        raise NotImplementedError(
            f"{name} is not embeddings, one list of layers, a norm and a head, as pp, cp, sp "
            "and a recipe without fsdp_units need"
        )
    others = [part for part in parts if part is not stacks[0]]
    before: list[nn.Module] = [part for part in others if isinstance(part, nn.Embedding)]
    if len(before) > 1:  # the tokens' comes first, and then those of positions
        before.sort(key=lambda part: part is not decoder.get_input_embeddings())
    before += [part for part in others if part not in before and _in_order(decoder, part, stacks[0])]
    return Anatomy(decoder, stacks[0], before, [part for part in others if part not in before], heads)


def require_plain_ends(anatomy: Anatomy) -> None:
    """What cuts the layers or the sequence must know what runs around them."""
    if (
        not any(isinstance(part, nn.Embedding) for part in anatomy.before[:1])
        or not all(_in_order(anatomy.decoder, part, anatomy.layers) for part in anatomy.before[1:])
        or len(anatomy.after) > 1
        or not all(_ends(anatomy, part) for part in anatomy.after)
    ):
        raise NotImplementedError(
            f"{type(anatomy.decoder).__name__} has more than an embedding and a norm around its layers, "
            "so pp, cp and sp can't split it"
        )


def is_token_wise(part: nn.Module) -> bool:
    """Linears and norms that get only the hidden states. In a decoder, what mixes tokens needs the cache."""
    return len(inspect.signature(part.forward).parameters) == 1 and all(
        not isinstance(each, nn.ModuleList | nn.ModuleDict)  # experts may have a capacity
        and (isinstance(each, nn.Linear) or all(weight.ndim < 2 for weight in each.parameters(recurse=False)))
        for each in part.modules()
    )


def names_in_forward(module: nn.Module) -> tuple[str, ...]:
    """The attributes and functions that its class's `forward` uses, in the order of their first use."""
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return code.co_names if code else ()


def reshaped_norms(anatomy: Anatomy) -> list[str]:
    """The final norm's name, if the decoder goes on to view its output in the shape of the input."""
    used = [each.argval for each in dis.get_instructions(inspect.unwrap(type(anatomy.decoder).forward))]
    names = [name for name, part in anatomy.decoder.named_children() if part in anatomy.after]
    return [name for name in names if name in used and "view" in used[used.index(name) :]]


def _ends(anatomy: Anatomy, part: nn.Module) -> bool:
    """A norm, or what takes its place after the layers, such as a mixer of several residual streams."""
    if all(weight.ndim < 2 for weight in part.parameters()):
        return True
    return _in_order(anatomy.decoder, anatomy.layers, part) and is_token_wise(part)


def _in_order(decoder: nn.Module, first: nn.Module, second: nn.Module) -> bool:
    children = dict(decoder.named_children())
    used = [children.get(name) for name in names_in_forward(decoder)]
    return [each for each in used if each in (first, second)] == [first, second]


def _with_parameters(owner: nn.Module) -> list[nn.Module]:
    return [child for child in owner.children() if next(child.parameters(), None) is not None]
