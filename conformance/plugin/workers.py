"""How many xdist workers a run gets, and which cases each takes."""

import os
import re

import pytest
from xdist.scheduler import LoadScopeScheduling

from conformance.families.catalogue import FAMILIES
from conformance.meshes import parse_mesh
from conformance.plugin import options

_FAMILY_AND_VARIANT = re.compile(r"::test_case\[(.+?)-[a-z]+=\d")


class ByReference(LoadScopeScheduling):
    """The cases of one family and variant share their reference's results, so they go to one worker."""

    def _split_scope(self, nodeid: str) -> str:
        return found[1] if (found := _FAMILY_AND_VARIANT.search(nodeid)) else nodeid


def workers_for(config: pytest.Config, cores: int) -> int:
    """A worker gets a core for each rank of its largest mesh. Its judge uses what waiting ranks leave."""
    if os.environ.get("PYTEST_XDIST_AUTO_NUM_WORKERS"):
        return cores
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    meshes = config.getoption(options.MESH.flag) or config.getini(options.MESH.ini)
    if not meshes:
        level = (config.getoption(options.LEVEL.flag) or [config.getini(options.LEVEL.ini)])[-1]
        for family in FAMILIES.values():
            further = family.axis_meshes if level.lower() == "full" else dict(family.axis_cases)
            meshes = [*meshes, *family.meshes, *further]
    try:
        return max(1, cores // max(parse_mesh(mesh).world_size for mesh in meshes))
    except ValueError:  # the usage error follows
        return 1
