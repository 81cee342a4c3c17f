"""How many xdist workers a run gets, and which cases each takes."""

import os
import re
import sys
from pathlib import Path

import pytest
from xdist.scheduler import LoadScopeScheduling

from conformance.plan.meshes import parse_mesh
from conformance.plugin import options
from conformance.plugin.settings.ini import ini_value
from conformance.text import encodable

_FAMILY_AND_VARIANT = re.compile(r"::test_case\[(.+?)-[a-z]+=\d")
_LARGEST_AT_QUICK, _LARGEST_AT_FULL = "tp=4", "pp=2,fsdp=2,tp=2"


class ByReference(LoadScopeScheduling):
    """The cases of one family and variant share their reference's results, so they go to one worker."""

    def _split_scope(self, nodeid: str) -> str:
        return found[1] if (found := _FAMILY_AND_VARIANT.search(nodeid)) else nodeid


def require_utf8_folders(config: pytest.Config, snapshots: Path | None) -> None:
    """xdist and syrupy send these between the processes themselves, and can send only UTF-8."""
    for folder in map(str, (config.invocation_params.dir, snapshots or "", *sys.path)):
        if encodable(folder) != folder:
            raise pytest.UsageError(f"-n can't be used with {encodable(folder)}, whose name is not UTF-8")


def workers_for(config: pytest.Config, cores: int) -> int:
    """A worker gets a core for each rank of its largest mesh. Its judge uses what waiting ranks leave."""
    if os.environ.get("PYTEST_XDIST_AUTO_NUM_WORKERS"):
        return cores
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    meshes = config.getoption(options.MESH.flag) or ini_value(config, options.MESH.ini)
    if not meshes:
        level = (config.getoption(options.LEVEL.flag) or [ini_value(config, options.LEVEL.ini)])[-1]
        meshes = [_LARGEST_AT_FULL if level.lower() == "full" else _LARGEST_AT_QUICK]
    try:
        return max(1, cores // max(parse_mesh(mesh).world_size for mesh in meshes))
    except ValueError:  # the usage error follows
        return 1
