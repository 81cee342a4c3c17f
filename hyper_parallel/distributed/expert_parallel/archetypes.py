"""Kinds of mixture-of-experts block, told apart by their structure and never by a class's name."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Literal

from torch import nn

__all__ = ["MoeArchetype", "moe_archetypes"]

# How experts are called: with equally many rows for each; with sorted rows and each expert's number of them;
# with tokens, their choices and the choices' weights; or as a table in which each expert is one row.
Call = Literal["blocks", "runs", "choices", "look_up"]
_CALLS: dict[int, Call] = {1: "blocks", 2: "runs", 3: "choices"}


@dataclass(frozen=True)
class MoeArchetype:
    """`compute_factory` is the dotted path of the function that splits such a block."""

    name: str
    router: Literal["top_k"]
    shared_expert: Literal["none", "added", "gated"]
    experts: Literal["batched"]
    compute_factory: str


_BLOCKS = "hyper_parallel.distributed.expert_parallel.blocks"
_ARCHETYPES = (
    MoeArchetype("routed", "top_k", "none", "batched", f"{_BLOCKS}.split_routed"),
    MoeArchetype("added_shared", "top_k", "added", "batched", f"{_BLOCKS}.split_with_shared_expert"),
    MoeArchetype("gated_shared", "top_k", "gated", "batched", f"{_BLOCKS}.split_with_gated_shared_expert"),
)


def moe_archetypes() -> Mapping[str, MoeArchetype]:
    return MappingProxyType({archetype.name: archetype for archetype in _ARCHETYPES})


def archetype_for_factory(path: str | None) -> MoeArchetype | None:
    return next((each for each in _ARCHETYPES if each.compute_factory == path), None)


@dataclass(frozen=True)
class MoeBlock:
    archetype: MoeArchetype
    experts: nn.Module
    count: int
    shared_expert: nn.Module | None
    shared_gate: nn.Module | None


def recognise(block: nn.Module) -> MoeBlock | None:
    """None for a block without experts. NotImplementedError for experts of no known archetype."""
    parts = [part for part in block.children() if next(part.parameters(), None) is not None]
    kind = type(block).__name__
    if any(isinstance(part, nn.ModuleList) for part in parts):
        raise NotImplementedError(
            f"{kind} keeps its experts in a list; only batched experts can be dealt, "
            "so replace the list by hyper_parallel.components.batched_experts"
        )
    batched = [part for part in parts if _expert_count(part)]
    if not batched:
        return None
    experts, count = batched[0], _expert_count(batched[0])
    others = [part for part in parts if part is not experts]
    routers = [part for part in others if _rows(part) == count][:1]
    gates = [part for part in others if _rows(part) == 1 and part not in routers]
    shared = [part for part in others if not _rows(part)]
    is_known = len(others) == 1 + len(shared) + len(gates) and len(gates) <= len(shared) <= 1
    takes_choices = count_experts(experts) and call_of(experts) == "choices"
    if not (routers and takes_choices and is_known and len(batched) == 1):
        raise NotImplementedError(f"{kind} is none of the archetypes {', '.join(moe_archetypes())}")
    sharing = "gated" if gates else "added" if shared else "none"
    (archetype,) = (each for each in _ARCHETYPES if each.shared_expert == sharing)
    return MoeBlock(archetype, experts, count, next(iter(shared), None), next(iter(gates), None))


def count_experts(module: nn.Module) -> int:
    """0 unless each of its weights holds all experts along its first dimension, and we know its call."""
    count, declared, call = _expert_count(module), getattr(module, "num_experts", 0), call_of(module)
    if isinstance(module, nn.Embedding):
        return module.num_embeddings if module.padding_idx is None else 0
    if call != "choices":
        return count if call and count == declared else 0
    weights = list(module.parameters())
    is_flat = isinstance(declared, int) and declared > 1 and len({weight.shape for weight in weights}) == 1
    return count or (declared if is_flat and weights[0].ndim == 2 and not len(weights[0]) % declared else 0)


def call_of(experts: nn.Module) -> Call | None:
    if isinstance(experts, nn.Embedding):
        return "look_up"
    return _CALLS.get(len(inspect.signature(experts.forward).parameters))


def _expert_count(part: nn.Module) -> int:
    """Batched experts have matrices stacked along a first dimension, which all their weights share."""
    weights = list(part.parameters())
    is_batched = any(weight.ndim == 3 for weight in part.parameters(recurse=False))
    return len(weights[0]) if is_batched and len({weight.shape[:1] for weight in weights}) == 1 else 0


def _rows(part: nn.Module) -> int:
    matrices = [weight for weight in part.parameters() if weight.ndim == 2]
    return len(matrices[0]) if len(matrices) == 1 else 0
