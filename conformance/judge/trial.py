"""A case in progress, in the judge's process."""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pkgutil import resolve_name
from typing import Any, TypeVar

from torch import Tensor

from conformance.compare.bounds import Expected
from conformance.families.subject import Subject
from conformance.findings import Failure, RankRaised, Refusal, Skip
from conformance.plan.cases import Case
from conformance.plan.meshes import Mesh
from conformance.ports.loading import describe_port
from conformance.ranks.pool import RankPool
from conformance.reference.reach import unreached_weights
from conformance.reference.routing import Routing
from conformance.text import some_of
from conformance.worker import on_rank
from conformance.worker.tensors import float_tensors

Truth = TypeVar("Truth")
Result = TypeVar("Result")

IMPORT_SECONDS = 120


@dataclass
class Trial:
    """`notes` say what a passing case left unjudged."""

    case: Case
    pool: RankPool
    pool_for: Callable[[Case], RankPool]
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        patience = max(self.case.timeout, IMPORT_SECONDS)
        self.port = self.pool.run(describe_port, self.case.port, timeout=patience)[0]
        self.hooks, self.offers = self.port.hooks, self.port.declared.offers
        # The checks that ran on the same built port before this one.
        self.earlier_checks: tuple[str, ...] = ()
        self.saw_non_finite = False
        self.unreached: tuple[str, ...] = ()
        self._bounds_are_telling: list[bool] = []

    def on_mesh(self, mesh: Mesh) -> "Trial":
        """The same port and subject. With as many ranks, it has the same pool."""
        case = replace(self.case, mesh=mesh)
        return Trial(case, self.pool_for(case), self.pool_for, self.notes)

    @contextmanager
    def on_subject(self, subject: Subject, how: str) -> Iterator[None]:
        """`how` says what sets it apart. A port that refuses it may still take the case's own."""
        own, self.case = self.case, replace(self.case, subject=subject)
        try:
            yield
        except Refusal as refusal:
            if subject == own.subject:
                raise
            raise Skip(f"the port refuses the model {how}: {refusal}") from None
        finally:
            self.case = own

    def asks_for(self, feature: str) -> bool:
        return feature not in self.case.subject.declined

    @contextmanager
    def unless_declined(self, offer: str, what: str) -> Iterator[None]:
        """A port may raise NotImplementedError in the block, unless it has declared that `offer`."""
        try:
            yield
        except Failure as failure:
            is_declined = (
                isinstance(failure, RankRaised) and NotImplementedError.__name__ in failure.error_types
            )
            if offer in self.offers or not is_declined:
                raise
            self.notes.append(f"the port has no {what}")
            self.build_port()  # the error has ended its ranks

    def build_port(self) -> None:
        self.earlier_checks = self.pool.run(on_rank.build, self.case)[0] or self.earlier_checks

    @property
    def hides_its_state(self) -> bool:
        """The judge can read such a port's weights and gradients, but not write or clear them."""
        return bool({"weights", "gradients"} & self.hooks)

    def run_own_check(self, name: str) -> Any:
        return resolve_name(target)(self) if (target := self.port.own_checks.get(name)) else None

    def fetch(self, function: Callable[..., Result], *args: Any, **options: Any) -> list[Result]:
        """`pool.run`, for results that are judged."""
        by_rank = self.pool.run(function, *args, **options)
        self.saw_non_finite |= not all(each.isfinite().all() for each in float_tensors(by_rank).values())
        return by_rank

    def run_beside(
        self,
        on_reference: Callable[[], Truth],
        routing_of: Callable[[Truth], Routing | list[Routing]],
        on_port: Callable[..., Result],
        *args: Any,
    ) -> tuple[Truth, list[Result]]:
        """`on_port` gets `args`, and then a routing to follow.

        In float64 it needs none, and gets None. Then both sides run at once, unless the model is a real one.
        """
        truth = functools.cache(on_reference)
        if self.case.subject.dtype == "float64" and not self.case.subject.checkpoint:
            by_rank = self.fetch(on_port, *args, None, meanwhile=truth)
        else:
            by_rank = self.fetch(on_port, *args, routing_of(truth()))
        return truth(), by_rank

    def note_unreached_weights(self) -> None:
        self.unreached = unreached_weights(self.case.subject)
        if self.unreached:
            self.notes.append(
                f"no batch reaches these weights, so their use was not judged: {some_of(self.unreached)}"
            )

    def ranks_of_shard(self, shard: int) -> list[int]:
        return [rank for rank in range(self.pool.world_size) if self.case.mesh.data_shard(rank) == shard]

    def outputs_of_shard(
        self, shard: int, name: str, by_rank: Sequence[Mapping[str, Tensor]]
    ) -> dict[int, Tensor | None]:
        """With a `call` of the port's own, stages before the last need not show any."""
        mesh = self.case.mesh
        last_stage = range(mesh.world_size - mesh.world_size // mesh.size("pp"), mesh.world_size)
        return {
            rank: by_rank[rank].get(name)
            for rank in self.ranks_of_shard(shard)
            if name in by_rank[rank] or rank in last_stage or "call" not in self.hooks
        }

    def relies_on(self, output: Expected) -> None:
        self._bounds_are_telling.append(output.is_telling)

    def relies_on_most(self, by_weight: Collection[Expected]) -> None:
        """Some gradients are zero but for rounding, so single ones don't count."""
        if 2 * sum(not tensor.is_telling for tensor in by_weight) > len(by_weight):
            raise Skip(f"in {self.case.subject.dtype}, rounding alone moves most gradients too far to judge")

    def require_telling_bounds(self) -> None:
        """A bound as large as its tensor would let zeros pass."""
        reason = f"in {self.case.subject.dtype}, rounding alone moves the reference too far to judge"
        if self._bounds_are_telling and not any(self._bounds_are_telling):
            raise Skip(f"{reason} anything")
        if not all(self._bounds_are_telling):
            self.notes.append(f"{reason} some outputs")
