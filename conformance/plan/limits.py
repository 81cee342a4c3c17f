"""How much time, memory and disk a case may take. Free of torch."""

from dataclasses import dataclass

GIB, MIB = 2**30, 2**20
_LEAST_REFERENCE_SECONDS = 30
_SECONDS_FOR_A_WEIGHT = 60 / 10**7
_RANK_GIB, _LEAST_RANK_GIB = 4, 2
# In float64: the reference, the port, their gradients and momentum, and the copies that go to the judge.
_COPIES_ON_A_RANK = 16


@dataclass(frozen=True)
class Limits:
    """None leaves a limit to follow the model's size."""

    reference_seconds: float | None = None
    modules: int = 10_000
    rank_memory_gib: float | None = None
    rank_output_mib: float = 100

    def seconds_for_reference(self, timeout: float, weights: int = 0) -> float:
        usual = max(_LEAST_REFERENCE_SECONDS, 2 * timeout) + int(weights * _SECONDS_FOR_A_WEIGHT)
        return self.reference_seconds or usual

    def memory_for_rank(self, weights: int, share_of_machine: int) -> int:
        """The default is in whole GiB, so that all small models have one limit and share their ranks."""
        ample = _RANK_GIB + weights * 8 * _COPIES_ON_A_RANK // GIB
        usual = min(ample, max(_LEAST_RANK_GIB, -(-share_of_machine // GIB)))
        return int((self.rank_memory_gib or usual) * GIB)

    @property
    def output_bytes(self) -> int:
        return int(self.rank_output_mib * MIB)
