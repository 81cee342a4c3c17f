"""A case in progress, in the judge's process."""

from dataclasses import dataclass, field

from conformance.cases import Case
from conformance.driving import on_rank
from conformance.ranks.pool import RankPool

_IMPORT_SECONDS = 120


@dataclass
class Trial:
    """`notes` say what a passing case left unjudged."""

    case: Case
    pool: RankPool
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        patience = max(self.case.timeout, _IMPORT_SECONDS)
        self.port_is_library = self.pool.run(on_rank.is_library, self.case.port, timeout=patience)[0]

    def build_port(self) -> None:
        self.pool.run(on_rank.build, self.case)

    def ranks_of_shard(self, shard: int) -> list[int]:
        return [rank for rank in range(self.pool.world_size) if self.case.mesh.data_shard(rank) == shard]
