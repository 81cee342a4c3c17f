"""Snapshots and entries of the passing list that no case has any more.

The cases are those of the run's families and ports at either level, however the run is narrowed.
"""

import re
from dataclasses import replace
from pathlib import Path

from conformance.baselines.snapshots import snapshot_path
from conformance.baselines.stored_cases import Stored, with_stored_cases
from conformance.checks import CHECKS
from conformance.families.subject import EVERY_RULE
from conformance.plan.cases import Case
from conformance.plan.selection import Selection, select_cases

_SETTING_IN_NAME = re.compile(r"-(port|recipe|model|shrunk|config|dtype|rules|seed)=.*")
_CHECK_AND_PORT = re.compile(rf"=\d+-(?:{'|'.join(CHECKS)})(.*)")


def stale_files(selection: Selection, stored: Stored) -> list[str]:
    def cases_of(each: Selection) -> list[Case]:
        return with_stored_cases(select_cases(each), each, stored)

    whole = replace(selection, meshes=[], checks=[], variants=[])
    cases = cases_of(selection) + cases_of(replace(whole, level="quick"))
    # The full level has tens of thousands of cases, and is mostly not needed.
    if not _unused(selection, stored, cases):
        return []
    return _unused(selection, stored, cases + select_cases(replace(whole, level="full")))


def _unused(selection: Selection, stored: Stored, cases: list[Case]) -> list[str]:
    # With every family in the run, a name that is none of them is left over too.
    families = None if EVERY_RULE in selection.families else [family.name for family in selection.families]
    found = []
    if stored.snapshots:
        unused = _unused_snapshots(stored.snapshots, cases, families, stored.model_as_typed)
        found += [f"stale snapshot, which no case has: {path}" for path in unused]
    if stored.passing:
        unused_ids = _unused_ids(stored.passing.ids, cases, families)
        found += [f"stale entry of {stored.passing.path}, which is no case: {each}" for each in unused_ids]
    return found


def _unused_snapshots(
    folder: Path, cases: list[Case], families: list[str] | None, model_as_typed: str | None
) -> list[Path]:
    """Those of another port, dtype, seed and so on are some other run's."""
    used = {snapshot_path(folder, case, model_as_typed) for case in cases}
    own = {_setting(path) for path in used}
    stored = (path for family in families or ["*"] for path in folder.glob(f"{family}/*/*.json"))
    return sorted(path for path in stored if path not in used and _setting(path) in own)


def _unused_ids(stored: frozenset[str], cases: list[Case], families: list[str] | None) -> list[str]:
    used = {case.id for case in cases}
    ports = {_port(case_id) for case_id in used}
    starts = tuple(f"{family}-" for family in families) if families else ""
    return sorted(each for each in stored - used if each.startswith(starts) and _port(each) in ports)


def _setting(path: Path) -> str:
    return found[0] if (found := _SETTING_IN_NAME.search(path.stem)) else ""


def _port(case_id: str) -> str:
    return found[1] if (found := _CHECK_AND_PORT.search(case_id)) else ""
