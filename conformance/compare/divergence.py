"""Finds where a port first parts from the reference, given how each traced tensor agrees."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

from torch import Tensor

from conformance.compare.agreement import Agreement, Fit

Key = TypeVar("Key")


@dataclass(frozen=True)
class Link(Generic[Key]):
    """One tensor of a pass: the reference's `value`, and the traced tensors that it is directly made from."""

    value: Tensor
    sources: frozenset[Key]
    agreement: Agreement


def misfits_behind(links: Mapping[Key, Link[Key]], ends: Iterable[Key]) -> list[Key]:
    """The tensors that lead to one of `ends` without any on the way agreeing, in the order of the pass."""
    wanted, found = set(ends), []
    for key in reversed(list(links)):
        if key in wanted and links[key].agreement.fit is not Fit.AGREES:
            found.append(key)
            wanted |= links[key].sources
    return found[::-1]


def first_divergence(links: Mapping[Key, Link[Key]], ends: Iterable[Key]) -> Key | None:
    """The origin of what is wrong at `ends`. `links` is in the order of the pass."""
    # A port may hold a tensor in a form of its own. A rank shows so by making something right from it.
    right_on: dict[Key, set[int]] = {}
    for link in (link for link in links.values() if link.agreement.fit is Fit.AGREES):
        for key in link.sources:
            right_on.setdefault(key, set()).update(link.agreement.ranks)
    redeemed = {
        key for key, ranks in right_on.items() if key in links and ranks >= set(links[key].agreement.ranks)
    }

    def suspects(fit: Fit, keys: Iterable[Key]) -> list[Key]:
        return [
            key
            for key in misfits_behind(links, keys)
            if links[key].agreement.fit is fit and key not in redeemed
        ]

    ends = list(ends)
    wrong = next(iter(suspects(Fit.WRONG, ends)), None)
    partials = suspects(Fit.PARTIAL, ends if wrong is None else [wrong])
    if not partials or (wrong is not None and links[wrong].agreement.ranks_alike):
        return wrong
    # Parts that were never summed. Modules may have handed them on; the one that made them is at fault.
    last = links[partials[-1]].value
    return next(key for key in partials if links[key].value.flatten().equal(last.flatten()))
