"""What pytest asks the judge's process before any case, because the answer needs torch."""

from pathlib import Path

from conformance.families import discovery
from conformance.families.memory import require_memory
from conformance.families.reference import build_reference
from conformance.families.size import weights_within
from conformance.families.subject import Family, Subject
from conformance.findings import Refusal, Skip
from conformance.plan.limits import Limits
from conformance.ranks import own_time
from conformance.reference.precision import runnable
from hyper_parallel.recipes.loader import load_recipe
from hyper_parallel.tools.model_integration.structure_inventory import inspect_local_model_assets


def model_types() -> tuple[list[str], list[str]]:
    """All causal-LM types, and those with a tensor-parallel plan."""
    return list(discovery.causal_lm_types()), list(discovery.types_with_tp_plan())


def family_of(model_type: str) -> Family:
    try:
        return discovery.discover_family(model_type)
    except Skip as skip:
        return Family(model_type, skip_reason=str(skip))


def reference_problem(subject: Subject, limits: Limits, timeout: float) -> str | None:
    """Why the reference can't be built. One that is too large is left for its cases to refuse."""
    try:
        if subject.checkpoint and Path(subject.checkpoint).is_dir():
            for name in inspect_local_model_assets(subject.checkpoint)["checkpoint"]["lfs_pointers"]:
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


def recipe_problem(path: str) -> str | None:
    try:
        load_recipe(Path(path))
    except ValueError as error:
        return str(error)
    return None
