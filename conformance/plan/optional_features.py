"""Finds the features without which a failure goes away. A port that lacks them may say so."""

from collections.abc import Callable
from dataclasses import replace

from conformance.families import features as f
from conformance.findings import Outcome
from conformance.plan.cases import Case, PortSpec

_BATCHES = (f.RIGHT_PADDING, f.PACKED_ROWS, f.LEFT_PADDING)
# What each check uses. One that includes others comes before them.
_USED_BY = {
    "forward": _BATCHES,
    "backward": (f.LABELS, *_BATCHES, f.AUXILIARY_LOSS, f.TRAINER_LOSS),
    "encoder": (f.LEFT_PADDING,),
    "generation": (
        f.GENERATION,
        f.LEFT_PADDING,
        f.UNCACHED_GENERATION,
        f.SINGLE_ROW_GENERATION,
        f.BEAM_SEARCH,
    ),
    "sampling": (f.GENERATION, f.LEFT_PADDING, f.SAMPLING_FILTERS),
    "step": (*_BATCHES, f.CLIPPING),
    "dropout": (f.DROPOUT, f.RIGHT_PADDING),
    "precision": (f.BFLOAT16, f.POSITION_IDS),
    "checkpoint": _BATCHES,
}
# Declining one of these leaves nothing of its check. Then this other one must pass.
_PLAIN_CHECK = {f.GENERATION: "forward", f.DROPOUT: "backward", f.BFLOAT16: "backward"}


class FeatureFinder:
    def __init__(self, judge: Callable[[Case], Outcome]) -> None:
        self._judge = judge
        self._last_found: dict[tuple[PortSpec, str], list[str]] = {}

    def behind(self, failed: Case) -> list[str]:
        """Empty if the case fails without any of them too."""
        declared, key = failed.port.declared, (failed.port, failed.check)
        if (
            (last := self._last_found.get(key))
            and not _PLAIN_CHECK.keys() & last
            and self._passes(failed, last)
        ):
            return last
        needed = [
            each for each in _USED_BY.get(failed.check, ()) if each not in declared.declines | declared.offers
        ]
        if not needed or failed.subject.family.batch_builder or not self._passes(failed, needed):
            return []
        for feature in list(needed):
            if (rest := [each for each in needed if each != feature]) and self._passes(failed, rest):
                needed = rest
        self._last_found[key] = needed
        return needed

    def _passes(self, case: Case, declined: list[str]) -> bool:
        check = next((_PLAIN_CHECK[each] for each in declined if each in _PLAIN_CHECK), case.check)
        # The plain check runs with no other batch than the one that needs no feature.
        without = frozenset(declined if check == case.check else _USED_BY[check])
        return (
            self._judge(replace(case, check=check, subject=replace(case.subject, declined=without))).status
            == "passed"
        )
