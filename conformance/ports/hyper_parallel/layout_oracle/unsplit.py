"""The op on whole tensors, and whether what the ranks hold stands for its results."""

import functools
import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from conformance.ports.hyper_parallel.layout_oracle import pieces
from conformance.ports.hyper_parallel.layout_oracle.examples import (
    Spread,
    name_after_call,
    name_gradient,
    name_output,
)
from conformance.ports.hyper_parallel.layout_oracle.functions import function_of
from conformance.ports.hyper_parallel.layout_oracle.samples import Sample

# Relative to the largest value, or to 1. A result sums at most 7**3 float64 terms below 2**7 in another
# order, which moves it by less than 1e-11; one step through float32 moves it by about 1e-8.
_TOLERANCE = 1e-10
# For a tensor that is float32 itself. A step through half precision moves it by 2e-4 or more.
_FLOAT32_TOLERANCE = 1e-5

Shard = tuple[tuple[int, ...], list[float]]


@dataclass
class Expected:
    whole: Tensor
    traits: tuple[str, ...] = ()
    _shards: dict[tuple[Spread, tuple[int, ...]], list[Shard]] = field(default_factory=dict)

    def shards(self, spread: Spread, mesh: tuple[int, ...]) -> list[Shard]:
        """By rank, the shape and the flat values."""
        if (spread, mesh) not in self._shards:
            cut = [pieces.shard_of(self.whole, spread, mesh, at) for at in pieces.coordinates(mesh)]
            self._shards[spread, mesh] = [(tuple(each.shape), each.flatten().tolist()) for each in cut]
        return self._shards[spread, mesh]

    @functools.cached_property
    def allowed(self) -> float:
        largest = max((abs(each) for each in self.whole.flatten().tolist() if math.isfinite(each)), default=0)
        return max(1.0, largest) * (_FLOAT32_TOLERANCE if self.whole.dtype == torch.float32 else _TOLERANCE)

    def differences(
        self, held: Sequence[list[float]], spread: Spread, mesh: tuple[int, ...]
    ) -> dict[int, tuple[float, float]]:
        """By rank, the first wrong value and the right one. A NaN is right only where the op gives one."""
        found = {}
        reduced = pieces.reduce_pending(held, spread.places, mesh)
        if self.whole.dtype == torch.bool:  # truth values add up with `or`
            reduced = [list(map(bool, values)) for values in reduced]
        for rank, (values, (_, wanted)) in enumerate(zip(reduced, self.shards(spread, mesh), strict=True)):
            for value, right in zip(values, wanted, strict=True) if values != wanted else ():
                if not (
                    value == right
                    or abs(value - right) <= self.allowed
                    or (value != value and right != right)
                ):
                    found[rank] = value, right
                    break
        return found


def run_plainly(form: str, sample: Sample, inputs: Sequence[Tensor]) -> tuple[list[Tensor], bool]:
    """The outputs, and whether they stand for Python numbers."""
    args, kwargs = sample.arguments_with(inputs)
    with warnings.catch_warnings(action="ignore"), pieces.autocast_for(sample):  # empty tensors warn
        result = function_of(form)(*args, **kwargs)
    outputs = pieces.outputs_of(result, inputs)
    return ([torch.tensor(result, dtype=torch.float64)], True) if outputs is None else (outputs, False)


@functools.lru_cache(maxsize=64)
def unsplit_results(form: str, sample: Sample, seed: int, with_gradients: bool) -> dict[str, Expected]:
    leaves = [pieces.whole_input(slot, number, seed).clone() for number, slot in enumerate(sample.slots)]
    sources = {
        name_gradient(number): leaf.requires_grad_()
        for number, leaf in enumerate(leaves)
        if with_gradients and leaf.is_floating_point()
    }
    with torch.enable_grad():
        inputs = [leaf.clone() for leaf in leaves]
        outputs, _ = run_plainly(form, sample, inputs)
    results = {
        name_output(number): Expected(each.detach(), pieces.traits_of(each, inputs))
        for number, each in enumerate(outputs)
    }
    results |= {name_after_call(number): Expected(each.detach()) for number, each in enumerate(inputs)}
    if tracked := {number: output for number, output in enumerate(outputs) if output.requires_grad}:
        incoming = [pieces.whole_gradient(tuple(out.shape), out.dtype, n, seed) for n, out in tracked.items()]
        gradients = torch.autograd.grad([*tracked.values()], [*sources.values()], incoming, allow_unused=True)
        results |= {
            name: Expected(each) for name, each in zip(sources, gradients, strict=True) if each is not None
        }
    return results
