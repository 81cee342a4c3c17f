"""Runs the reference in float64, and again under rounding to see how far each result moves."""

import functools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from conformance.compare.bounds import Expected, working_dtype
from conformance.families.reference import build_reference
from conformance.families.subject import Subject
from conformance.families.weights import cast_weights, draw, seeded, weights_of
from conformance.findings import Failure

Key = TypeVar("Key")
Result = TypeVar("Result")

_NUDGED_PROBES = 2


def remembered(subject: Subject, key: Hashable, compute: Callable[[], Result]) -> Result:
    """Keeps a small reference's results for the meshes and ports that follow it."""
    if subject.checkpoint:
        return compute()
    results = _results_of(subject)
    if key not in results:
        results[key] = compute()
    return results[key]


@functools.lru_cache(maxsize=1)
def _results_of(subject: Subject) -> dict[Hashable, Any]:
    return {}


def exact_reference(subject: Subject) -> nn.Module:
    return cast_weights(build_reference(subject), torch.float64)


def expect(subject: Subject, observe: Callable[[nn.Module], Mapping[Key, Tensor]]) -> dict[Key, Expected]:
    dtype = getattr(torch, subject.dtype)
    expected = {
        key: Expected(value.double(), dtype) for key, value in observe(exact_reference(subject)).items()
    }
    for probe in _rounded_references(subject, working_dtype(dtype)):
        for key, value in observe(probe).items():
            if key in expected:
                expected[key].add_probe(value)
    for key, tensor in expected.items():
        if math.isinf(tensor.bound):  # under which anything would pass
            raise Failure(
                "crash", "the reference", (), f"the reference itself gives NaN or infinity for {key}"
            )
    return expected


def _rounded_references(subject: Subject, dtype: torch.dtype) -> Iterator[nn.Module]:
    """One that computes in `dtype`, then some whose weights each moved as rounding to `dtype` could."""
    yield cast_weights(build_reference(subject), dtype)
    for probe in range(_NUDGED_PROBES):
        model = exact_reference(subject)
        generator = seeded(subject.seed, "probe", probe)
        for weight in weights_of(model).values():
            weight.data *= 1 + draw(weight.shape, generator).double() * torch.finfo(dtype).eps / 2
        yield model
