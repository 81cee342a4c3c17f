"""What pytest asks the judge's process before any case, because the answer needs torch."""

import contextlib
from pathlib import Path
from typing import Any

from conformance.families import discovery, shrinking
from conformance.families.discovery.probing import Unusable
from conformance.families.memory import machine_memory, require_memory
from conformance.families.reference import build_reference
from conformance.families.size import weights_within
from conformance.families.subject import Family, Fields, Subject
from conformance.findings import Failure, Refusal, Skip
from conformance.judge.trial import IMPORT_SECONDS
from conformance.plan.cases import PortSpec
from conformance.plan.limits import Limits
from conformance.ports.declaration import Declaration
from conformance.ports.hyper_parallel.tools import lfs_pointers
from conformance.ports.loading import describe_port
from conformance.ranks import own_time
from conformance.ranks.cluster import Cluster
from conformance.ranks.launcher import Launcher
from conformance.ranks.pool import RankPool
from conformance.ranks.quota import Quota
from conformance.ranks.worker import is_harness_file
from conformance.reference.precision import runnable


def model_types() -> tuple[dict[str, str], list[str]]:
    """Each name that discovery takes, with its family's own, and the types with a tensor-parallel plan."""
    names = {typed: named.name for typed, named in discovery.discoverable_families().items()}
    return names, discovery.types_with_tp_plan()


def family_of(name: str) -> Family:
    try:
        return discovery.discover_family(name)
    except Skip as skip:
        return Family(name, skip_reason=str(skip), head=discovery.discoverable_families()[name].head)


def shrunk_family(blank: Family, stored: dict[str, Any], overrides: Fields, seconds: float) -> Family | str:
    """Or why the config can't be shrunk."""
    try:
        with own_time.limit(seconds):
            return shrinking.shrunk_family(blank, stored, overrides)
    except Unusable as error:
        return str(error)


def reference_problem(subject: Subject, limits: Limits, timeout: float) -> str | None:
    """Why the reference can't be built. One that is too large is left for its cases to refuse."""
    try:
        if subject.checkpoint and Path(subject.checkpoint).is_dir():
            for name in lfs_pointers(subject.checkpoint):
                return f"{name} is a Git LFS pointer; run git lfs pull"
        with own_time.limit(limits.seconds_for_reference(timeout)):
            weights = weights_within(subject, limits.modules)
            require_memory(subject, 1)
        with own_time.limit(limits.seconds_for_reference(timeout, weights)):
            (runnable if subject.family.reference_builder else build_reference)(subject)
    except Refusal:
        return None
    except Exception as error:  # transformers, safetensors and users' builders each have their own
        return " ".join(str(error).split())[:300] or type(error).__name__
    return None


def declaration_of(
    port: PortSpec, launcher: Launcher | Cluster, limits: Limits, timeout: float
) -> Declaration | str:
    """Or why the port can't be imported. That happens on a rank, as ever."""
    quota = Quota(limits.memory_for_rank(0, machine_memory()), limits.output_bytes)
    with contextlib.closing(RankPool(launcher, 1, max(timeout, IMPORT_SECONDS), quota)) as pool:
        try:
            return pool.run(describe_port, port)[0].declared
        except (Failure, Refusal, Skip) as error:
            lines = str(error).splitlines()
            return "\n".join(line for line in lines if not is_harness_file(line.strip()))
