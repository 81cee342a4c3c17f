"""A merged model must cost the user nothing: a failure is narrowed, and a refusal hides no other fault."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from conformance.families.features import UNEVEN_SPLITS
from conformance.families.subject import Family, Variant
from conformance.findings import THE_REFERENCE, Outcome
from conformance.plan.cases import Case
from conformance.plan.conditions import conditions_of, merged, splits_unevenly, without
from conformance.plan.optional_features import FeatureFinder
from conformance.ports.built_in import BUILT_IN


@dataclass(frozen=True)
class Result:
    """`judged` is the model that ran. `outcome` is that of `narrowed`: as few conditions as show it."""

    judged: Case
    narrowed: Case
    outcome: Outcome
    is_known: bool = False
    is_narrowed: bool = True
    # What the port may decline to be rid of the failure: all of these features, or else one condition.
    features: tuple[str, ...] = ()
    may_decline: bool = False

    @property
    def conditions(self) -> list[Variant]:
        return conditions_of(self.narrowed.subject.family, self.narrowed.subject.variant)

    @property
    def explained(self) -> Outcome:
        outcome, names = self._with_conditions, self.features or self._condition_to_decline
        if outcome.finding is None or not names:
            return outcome
        needs = f"it shows only with {' or '.join(names)}; " if self.features else ""
        line = f"{needs}if the port isn't meant to support that, declare declines={json.dumps(names)}"
        return replace(outcome, finding=outcome.finding.with_line(line))

    @property
    def _condition_to_decline(self) -> list[str]:
        is_needed = (
            self.is_narrowed and self.judged.subject.variant.merges and not self.outcome.earlier_checks
        )
        if not (self.may_decline and is_needed):
            return []
        if any(splits_unevenly(each, self.judged.mesh) for each in self.conditions):
            return [UNEVEN_SPLITS]
        return [each.name for each in self.conditions[:1]]

    @property
    def _with_conditions(self) -> Outcome:
        """Named, where the model had others too."""
        outcome, names = self.outcome, ", ".join(each.name for each in self.conditions)
        if not (self.is_narrowed and self.judged.subject.variant.merges) or outcome.status == "passed":
            return outcome
        if outcome.finding is None:
            return replace(outcome, reason=f"with {names}: {outcome.reason}") if names else outcome
        if outcome.earlier_checks:
            line = f"it shows only on a port that has run the checks {', '.join(outcome.earlier_checks)}"
        else:
            line = f"the fewest conditions that show it: {names}" if names else "base fails too"
        return replace(outcome, finding=outcome.finding.with_line(line))


class Narrower:
    """`is_known(case, where)` says whether the user expects that failure.

    `advises`: a finding says what the port could decline, which takes further runs.
    """

    def __init__(
        self, judge: Callable[[Case], Outcome], is_known: Callable[[Case, str], bool], advises: bool = True
    ) -> None:
        self._judge_on_ranks, self._is_known = judge, is_known
        self._feature_finder = FeatureFinder(self._judge) if advises else None
        self._family: Family | None = None
        self._outcomes: dict[Case, Outcome] = {}
        self._refused_builds: dict[Case, Outcome] = {}
        self._suspects: list[frozenset[Variant]] = [frozenset()]

    def results(self, case: Case) -> Iterator[Result]:
        """The case's own, then those of the models that are judged in its place."""
        family, waiting, seen = case.subject.family, [case], set()
        if family != self._family:
            self._family, self._outcomes, self._refused_builds, self._suspects = family, {}, {}, [frozenset()]
        while waiting:
            if frozenset((case := waiting.pop(0)).subject.variant.conditions) in seen:
                continue
            seen.add(frozenset(case.subject.variant.conditions))
            yield (result := self._result(case))
            if result.outcome.status == "failed" and not result.is_known:
                return
            if result.outcome.status != "passed" and case.subject.variant.merges:
                # Conditions that are refused only together must each be judged beside the others.
                rest = (without(family, case.subject.variant, [each]) for each in result.conditions)
                waiting += [case.with_variant(variant) for variant in rest if variant.conditions]

    def _result(self, case: Case) -> Result:
        outcome = self._judge(case)
        if outcome.status == "passed":
            return Result(case, case, outcome)
        narrowed = self._narrow(case, lambda other: _kind_of(other) == _kind_of(outcome))
        if (finding := outcome.finding) is None:
            return Result(case, narrowed, self._judge(narrowed))
        if self._expects(case, narrowed) and not any(
            self._is_known(each, finding.where) for each in (case, narrowed)
        ):
            # The fewer conditions show a known failure, but the model itself fails elsewhere.
            narrowed = self._narrow(
                case, lambda other: bool(other.finding and other.finding.where == finding.where)
            )
        outcome = self._judge(narrowed)
        if _kind_of(outcome) == "no reference" and narrowed.subject.variant.merges and self._is_ours(case):
            return Result(
                case, narrowed, Outcome("skipped", reason="transformers has no model with all of them")
            )
        return self._with_advice(Result(case, narrowed, outcome, self._expects(case, narrowed)))

    def _with_advice(self, result: Result) -> Result:
        is_the_users = result.judged.port.target not in BUILT_IN and _kind_of(result.outcome) == "failed"
        if not self._feature_finder or not is_the_users or result.is_known:
            return result
        finding = result.outcome.finding
        # A hang costs each attempt a timeout, and a fault after other checks would not come again.
        is_repeatable = finding is not None and finding.kind != "hang" and not result.outcome.earlier_checks
        found = self._feature_finder.behind(result.narrowed) if is_repeatable else []
        return replace(result, features=tuple(found), may_decline=True)

    @staticmethod
    def _is_ours(case: Case) -> bool:
        """Conditions that the plan merged may not go together. Those that the user joined must."""
        return case.subject.variant.name != "+".join(case.subject.variant.merges)

    def _expects(self, case: Case, narrowed: Case) -> bool:
        finding = self._judge(narrowed).finding
        return finding is not None and any(self._is_known(each, finding.where) for each in (case, narrowed))

    def _narrow(self, case: Case, shows: Callable[[Outcome], bool]) -> Case:
        family, outcome = case.subject.family, self._judge(case)
        # A fault that needs earlier checks, or a reference that never ends, would cost each attempt too much.
        if (
            not case.subject.variant.merges
            or outcome.earlier_checks
            or _kind_of(outcome) == "endless reference"
        ):
            return case

        def model_with(conditions: Sequence[Variant] | frozenset[Variant]) -> Case:
            return case if set(conditions) == set(own) else case.with_variant(merged(family, conditions))

        own = conditions_of(family, case.subject.variant)
        for suspect in self._suspects:
            if suspect <= set(own) and shows(self._judge(model_with(suspect))):
                return model_with(suspect)
        found = fewest(own, lambda conditions: shows(self._judge(model_with(conditions))))
        if not shows(self._judge(model_with(found))):
            return case
        self._suspects.append(frozenset(found))
        return model_with(found)

    def _judge(self, case: Case) -> Outcome:
        build = replace(case, check="", is_brief=False)
        if case.check != "layout" and build in self._refused_builds:  # that one builds with other options
            return self._refused_builds[build]
        if case not in self._outcomes:
            outcome = self._judge_on_ranks(case)
            if outcome.finding and outcome.earlier_checks:  # its rerun line would start from a new port
                alone = self._judge_on_ranks(case)
                outcome = alone if alone.finding else outcome
            if outcome.is_refused_by_the_port and case.check != "layout":
                self._refused_builds[build] = outcome
            self._outcomes[case] = outcome
        return self._outcomes[case]


def fewest(
    candidates: Sequence[Variant], shows: Callable[[Sequence[Variant]], bool], kept: Sequence[Variant] = ()
) -> list[Variant]:
    """By halving. `shows` holds for `kept` with all candidates, and not for `kept` alone."""
    if len(candidates) == 1:
        return list(candidates)
    first, second = candidates[: len(candidates) // 2], candidates[len(candidates) // 2 :]
    for half in (first, second):
        if shows([*kept, *half]):
            return fewest(half, shows, kept)
    of_first = fewest(first, shows, [*kept, *second])
    return of_first + fewest(second, shows, [*kept, *of_first])


def _kind_of(outcome: Outcome) -> str:
    if outcome.finding and outcome.finding.where == THE_REFERENCE:
        return "endless reference" if outcome.finding.kind == "hang" else "no reference"
    return outcome.status
