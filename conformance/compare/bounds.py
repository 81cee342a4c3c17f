"""How far a right port may be from the reference, derived from the reference's sensitivity to rounding."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from conformance.findings import Reading

# A port's rounding errors are one more draw from the distribution that the probes sample.
_HEADROOM = 8
NOT_FINITE = "it holds NaN or infinity"


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """transformers drops to float32 inside norms, rotary tables and losses, whatever the model's dtype."""
    return torch.float32 if dtype == torch.float64 else dtype


def largest(tensor: Tensor) -> float:
    """The largest magnitude; infinite with a NaN, so that no comparison lets one through."""
    if tensor.numel() == 0:
        return 0.0
    peak = tensor.abs().max().item()
    return math.inf if math.isnan(peak) else peak


def distance(found: Tensor, expected: Tensor) -> float:
    """The largest difference. Equal infinities, as in masked logits, are no difference."""
    found, expected = found.double(), expected.double()
    return largest((found - expected).masked_fill_(found == expected, 0))


@dataclass
class Expected:
    """A reference tensor in float64. `noise` is the most that any rounded run of the reference moved it.

    Those runs can only widen the bound, so `run_probes` may put them off until an error exceeds the least.
    """

    value: Tensor
    dtype: torch.dtype
    noise: float = 0.0
    run_probes: Callable[[], None] | None = None
    # The least bound, in rounding steps of the largest element.
    least_steps: float = _HEADROOM
    # For a difference of stored numbers, which is no more exact than they are.
    floor: float = 0.0

    def __post_init__(self) -> None:
        self.scale = largest(self.value.nan_to_num(math.nan, 0, 0))

    def add_probe(self, probe: Tensor) -> None:
        self.noise = max(self.noise, distance(probe, self.value))

    @property
    def bound(self) -> float:
        if self.run_probes:
            self.run_probes()
        return max(_HEADROOM * self.noise, self.least_bound)

    @property
    def least_bound(self) -> float:
        return max(self.floor, self.least_steps * torch.finfo(working_dtype(self.dtype)).eps * self.scale)

    def allows(self, error: float) -> bool:
        return error <= self.least_bound or error <= self.bound

    @property
    def is_telling(self) -> bool:
        """Zeros would not pass. While the probes are put off, all that passed was within the least bound."""
        return not self.scale or (self.least_bound if self.run_probes else self.bound) < self.scale

    def reading(self, name: str, error: float) -> Reading:
        return Reading(name, error / (self.scale or 1), self.bound / (self.scale or 1))

    def describe(self, error: float) -> str:
        if math.isinf(error):
            return NOT_FINITE
        if not self.scale:
            return f"error {error:.2g} where the reference has 0, allowed {self.bound:.1g}"
        return f"relative error {error / self.scale:.2g}, allowed {self.bound / self.scale:.1g}"


def constant_factor(found: Sequence[Tensor], expected: Sequence[Tensor], bound: float) -> float | None:
    """The factor by which `found` is `expected`, if there is one."""
    got, want = (torch.cat([part.double().flatten() for part in parts]) for parts in (found, expected))
    factor = (got @ want / (want @ want)).item()
    return (
        factor
        if math.isfinite(factor) and distance(got, factor * want) <= max(1, abs(factor)) * bound
        else None
    )
