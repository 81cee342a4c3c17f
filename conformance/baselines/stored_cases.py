"""An entry of a list, or a snapshot, guards its case. So a run takes that case even if its plan does not."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from conformance.baselines.known_failures import KnownFailure
from conformance.baselines.passing import PassingList
from conformance.baselines.snapshots import snapshot_path
from conformance.baselines.spellings import ID
from conformance.families.subject import Family, Variant
from conformance.plan.cases import Case
from conformance.plan.conditions import find_variant
from conformance.plan.selection import Selection, checks_of


@dataclass(frozen=True)
class Stored:
    passing: PassingList | None
    known_failures: Sequence[KnownFailure]
    snapshots: Path | None
    model_as_typed: str | None

    def variants_of(self, family: Family) -> Iterator[Variant]:
        ids = filter(None, map(ID.fullmatch, self.passing.ids if self.passing else ()))
        names = {found["variant"] for found in ids if found["family"] == family.name}
        names |= {each.name for each in family.variants if any(self._naming(each))}
        if self.snapshots:
            names |= {path.name.partition("-")[0] for path in (self.snapshots / family.name).glob("*/*.json")}
        return filter(None, (find_variant(family, name) for name in sorted(names)))

    def has(self, case: Case) -> bool:
        """A known failure counts for the variant that it names, so that it is found out when it is stale."""
        if self.passing and case.id in self.passing.ids:
            return True
        if self.snapshots and snapshot_path(self.snapshots, case, self.model_as_typed).exists():
            return True
        return any(entry.covers(case.id) for entry in self._naming(case.subject.variant))

    def _naming(self, variant: Variant) -> Iterator[KnownFailure]:
        return (entry for entry in self.known_failures if f"-{variant.name}-" in entry.cases)


def with_stored_cases(planned: list[Case], selection: Selection, stored: Stored) -> list[Case]:
    """Only those on the meshes that the run has for their family and port, and of its checks."""
    if selection.variants:
        return planned
    cases: list[Case] = []
    for family in selection.families:
        own = {case.id: case for case in planned if case.subject.family.name == family.name}
        places = list(dict.fromkeys((case.port, case.mesh) for case in own.values()))
        for variant in stored.variants_of(family):
            for port, mesh in places:
                wanted = selection.checks or port.declared.checks
                for check in (check for check in checks_of(family) if check in wanted):
                    case = selection.case(family, variant, port, mesh, check)
                    if case.id not in own and stored.has(case):
                        own[case.id] = case
        cases += own.values()
    return cases
