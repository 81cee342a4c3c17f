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
from conformance.families.subject import SUBJECTS_CACHED, Subject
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


@functools.lru_cache(SUBJECTS_CACHED)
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
    routing: Routing | None = None,
    rounds_tables: bool = False,
) -> Expectations[Key]:
    """Calls `observe` on the exact reference first, then on the rounded ones.

    `lazily`: those wait until a bound is needed. A right port is mostly within the least one.
    `routing` is for all of them to follow, in place of the exact one's own.
    `rounds_tables`: rotary frequencies move by a float32 rounding too, which far positions magnify.
    """
    dtype, followed = getattr(torch, subject.dtype), routing or Routing()
    with followed.following(dtype) if routing else followed.recording():
        exact = observe(exact_reference(subject))
    expected = {key: Expected(value.double(), dtype) for key, value in exact.items()}

    def require_finite() -> None:
        for key, tensor in expected.items():
            if must_be_finite and math.isinf(max(tensor.scale, tensor.noise)):  # or anything would pass
                message = f"the reference itself gives NaN or infinity for {key}"
                raise Failure("crash", THE_REFERENCE, (), message)

    def run_probes() -> None:
        for probe in _rounded_references(subject, working_dtype(dtype)):
            with followed.following(working_dtype(dtype)):
                rounded = observe(_with_rounded_tables(probe) if rounds_tables else probe)
            for key, value in rounded.items():
                if key in expected:
                    expected[key].add_probe(value)
        require_finite()
        for tensor in expected.values():
            tensor.run_probes = None

    if lazily:
        require_finite()
        for tensor in expected.values():
            tensor.run_probes = run_probes
    else:
        run_probes()
    return Expectations(expected, followed)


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


def _with_rounded_tables(model: nn.Module) -> nn.Module:
    weights = weights_of(model)
    for name, table in model.named_buffers():
        if name not in weights and table.is_floating_point():
            table.mul_(1 + torch.finfo(torch.float32).eps)
    return model


def _copy_of(subject: Subject, key: Hashable, build: Callable[[], nn.Module]) -> nn.Module:
    if subject.checkpoint or subject.family.reference_builder:
        return build()
    return remembered(subject, ("model", key), lambda: Copier(build())).copy()
