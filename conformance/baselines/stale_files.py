"""Snapshots and entries of the passing list that no case has any more.

The cases are those of the run's families and ports at either level, however the run is narrowed.
"""

import re
from dataclasses import replace
from pathlib import Path

from conformance.baselines.snapshots import snapshot_path
from conformance.families.subject import EVERY_RULE
from conformance.plan.cases import CHECKS, Case
from conformance.plan.selection import select_cases
from conformance.plugin.settings.reading import Settings

_SETTING_IN_NAME = re.compile(r"-(port|recipe|model|config|dtype|rules|seed)=.*")
_CHECK_AND_PORT = re.compile(rf"=\d+-(?:{'|'.join(CHECKS)})(.*)")


def leftovers(settings: Settings, model_as_typed: str | None) -> list[str]:
    whole = replace(settings, meshes=[], checks=[], variants=[])
    cases = select_cases(settings) + select_cases(replace(whole, level="quick"))
    # The full level has tens of thousands of cases, and is mostly not needed.
    if not _unused(settings, cases, model_as_typed):
        return []
    return _unused(settings, cases + select_cases(replace(whole, level="full")), model_as_typed)


def _unused(settings: Settings, cases: list[Case], model_as_typed: str | None) -> list[str]:
    # With every family in the run, a name that is none of them is left over too.
    families = None if EVERY_RULE in settings.families else [family.name for family in settings.families]
    found = []
    if settings.snapshots:
        unused = _unused_snapshots(settings.snapshots, cases, families, model_as_typed)
        found += [f"stale snapshot, which no case has: {path}" for path in unused]
    if settings.passing:
        unused_ids = _unused_ids(settings.passing.ids, cases, families)
        found += [f"stale entry of {settings.passing.path}, which is no case: {each}" for each in unused_ids]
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
