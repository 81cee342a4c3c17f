"""The usual slips in converting a block's weights, each as the reference weights that it amounts to."""

import re
from collections.abc import Callable, Iterator
from itertools import combinations
from typing import NamedTuple

from torch import Tensor

from conformance.judge.locating.port_names import place_in_port
from conformance.judge.shard_maps import Holdings

QUERY_OR_KEY = re.compile(r"\.([qk])_(proj|norm)\.(weight|bias)$")


class Slip(NamedTuple):
    """The weights that it changes, and the lines that say what went wrong and where."""

    weights: Callable[[], dict[str, Tensor]]
    lines: Callable[[], list[str]]


def simple_slips(weights: dict[str, Tensor], holdings: Holdings) -> Iterator[Slip]:
    yield from _swaps(weights, holdings)
    yield from _within_one_weight(weights, holdings)
    yield from _rotary_orders(weights, holdings)


def _slip(weights: dict[str, Tensor], what: str, holdings: Holdings) -> Slip:
    def lines() -> list[str]:
        places = ((name, place_in_port(holdings, name)) for name in weights if not name.endswith(".bias"))
        return [what, *(f"{short(name)} is {place}" for name, place in places if place)]

    return Slip(lambda: weights, lines)


def _swaps(weights: dict[str, Tensor], holdings: Holdings) -> Iterator[Slip]:
    for first, second in combinations(weights, 2):
        if weights[first].shape == weights[second].shape:
            what = f"{short(first)} and {short(second)} are swapped"
            swapped = {first: weights[second], second: weights[first]}
            yield _slip(swapped, what, holdings)
            if (one := bias_of(first)) in weights and (other := bias_of(second)) in weights:
                biases = {one: weights[other], other: weights[one]}
                yield _slip(swapped | biases, f"{what}, and so are their biases", holdings)


def _within_one_weight(weights: dict[str, Tensor], holdings: Holdings) -> Iterator[Slip]:
    for name, weight in ((name, weight) for name, weight in weights.items() if weight.ndim > 1):
        if weight.shape[-1] == weight.shape[-2]:
            yield _slip({name: weight.mT}, f"{short(name)} is transposed", holdings)
        for dim in (dim for dim in (-2, -1) if weight.shape[dim] % 2 == 0):
            half, kind = weight.shape[dim] // 2, "rows" if dim == -2 else "columns"
            what = f"{kind} 0:{half} and {half}:{2 * half} of {short(name)} are swapped"
            yield _slip({name: weight.roll(half, dim)}, what, holdings)


def _rotary_orders(weights: dict[str, Tensor], holdings: Holdings) -> Iterator[Slip]:
    """transformers rotates a head's two halves against each other, and others its neighbouring rows."""
    kinds = {name: found[1] for name in weights if (found := QUERY_OR_KEY.search(name))}
    for concerned in ("qk", "q", "k"):
        if not (names := [name for name, kind in kinds.items() if kind in concerned]):
            continue
        size = getattr(holdings.reference.get_submodule(names[0].rsplit(".", 2)[0]), "head_dim", 1)
        if size % 2 or any(len(weights[name]) % size for name in names):
            continue
        for shape in ((-1, size // 2, 2), (-1, 2, size // 2)):
            moved = {name: weights[name].unflatten(0, shape).transpose(1, 2).flatten(0, 2) for name in names}
            matrices = " and ".join(short(name) for name in names if weights[name].ndim == 2)
            what = (
                f"in each head of {matrices}, "
                f"the {size} rows are not in the order of the port's rotary embedding (halves, or pairs)"
            )
            yield _slip(moved, what, holdings)


def bias_of(name: str) -> str:
    return f"{name.removesuffix('.weight')}.bias"


def short(name: str) -> str:
    return ".".join(name.split(".")[-2:])
