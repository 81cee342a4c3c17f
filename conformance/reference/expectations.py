"""Runs the reference in float64, and again under rounding to see how far each result moves."""

import functools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from conformance.compare.bounds import Expected, working_dtype
from conformance.families.copying import Copier
from conformance.families.reference import build_reference
from conformance.families.subject import Subject
from conformance.families.weights import cast_weights, draw, seeded, weights_of
from conformance.findings import THE_REFERENCE, Failure
from conformance.reference.routing import Routing

Key = TypeVar("Key")
Result = TypeVar("Result")

_NUDGED_PROBES = 2


@dataclass
class Expectations(Generic[Key]):
    tensors: dict[Key, Expected]
    routing: Routing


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
    dtype = getattr(torch, subject.widest_dtype)
    return _copy_of(subject, "exact", lambda: cast_weights(build_reference(subject), dtype))


def expect(
    subject: Subject,
    observe: Callable[[nn.Module], Mapping[Key, Tensor]],
    *,
    must_be_finite: bool = True,
    lazily: bool = False,
) -> Expectations[Key]:
    """Calls `observe` on the exact reference first, then on the rounded ones.

    `lazily`: in float64, those wait until a bound is needed. A right port is mostly far within the least one.
    """
    dtype, routing = getattr(torch, subject.dtype), Routing()
    with routing.recording():
        exact = observe(exact_reference(subject))
    expected = {key: Expected(value.double(), dtype) for key, value in exact.items()}

    def require_finite() -> None:
        for key, tensor in expected.items():
            if must_be_finite and math.isinf(max(tensor.scale, tensor.noise)):  # or anything would pass
                message = f"the reference itself gives NaN or infinity for {key}"
                raise Failure("crash", THE_REFERENCE, (), message)

    def run_probes() -> None:
        for probe in _rounded_references(subject, working_dtype(dtype)):
            with routing.following(working_dtype(dtype)):
                rounded = observe(probe)
            for key, value in rounded.items():
                if key in expected:
                    expected[key].add_probe(value)
        require_finite()
        for tensor in expected.values():
            tensor.run_probes = None

    if lazily and dtype == torch.float64:
        require_finite()
        for tensor in expected.values():
            tensor.run_probes = run_probes
    else:
        run_probes()
    return Expectations(expected, routing)


def _rounded_references(subject: Subject, dtype: torch.dtype) -> Iterator[nn.Module]:
    """One that computes in `dtype`, then some whose weights each moved as rounding to `dtype` could."""
    is_exact = dtype == getattr(torch, subject.widest_dtype)
    if not is_exact:
        yield _copy_of(subject, dtype, lambda: cast_weights(build_reference(subject), dtype))
    # Weights that are stored in `dtype` move only by a whole step.
    step = torch.finfo(dtype).eps * (1 if is_exact else 0.5)
    for probe in range(_NUDGED_PROBES + is_exact):
        yield _copy_of(subject, probe, functools.partial(_nudged, subject, probe, step))


def _nudged(subject: Subject, probe: int, step: float) -> nn.Module:
    model, generator = exact_reference(subject), seeded(subject.seed, "probe", probe)
    for weight in weights_of(model).values():
        weight.data.addcmul_(weight.data, draw(weight.shape, generator).to(weight.dtype), value=step)
    return model


def _copy_of(subject: Subject, key: Hashable, build: Callable[[], nn.Module]) -> nn.Module:
    if subject.checkpoint or subject.family.reference_builder:
        return build()
    return remembered(subject, ("model", key), lambda: Copier(build())).copy()
