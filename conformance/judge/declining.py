"""Fits a case to what its port declines, and to the precision that it computes in."""

from dataclasses import replace

from conformance.families import features
from conformance.families.subject import Subject
from conformance.findings import Refusal, Skip
from conformance.plan.cases import Case
from conformance.plan.conditions import declined_in
from conformance.ports.declaration import Declaration


def subject_for(case: Case, declared: Declaration, notes: list[str]) -> Subject:
    subject = case.subject
    declined = subject.declined | declared.declines.intersection(features.FEATURES)
    for condition in declined_in(subject.family, subject.variant, case.mesh, declared.declines):
        name = condition.name if condition.name in declared.declines else features.UNEVEN_SPLITS
        raise Refusal(f"the port declines {name}")
    if (needed := features.OF_CHECK.get(case.check)) in declined:
        raise Skip(f"the port declines {needed}")
    if names := listed(case, declared):
        notes.append(f"the port declines these, so they were not judged: {', '.join(names)}")
    if declared.mixed_precision:
        notes.append("the port computes in bfloat16, where only gross faults show; judge it in float32 too")
        return replace(subject, declined=declined, dtype="bfloat16", has_master_weights=True)
    if subject.dtype == "bfloat16" and features.BFLOAT16 in declined:
        raise Refusal("the port declines bfloat16")
    is_too_wide = subject.dtype == "float64" and features.FLOAT64 in declined
    return replace(subject, declined=declined, dtype="float32" if is_too_wide else subject.dtype)


def listed(case: Case, declared: Declaration) -> tuple[str, ...]:
    """The declined features, then the declined conditions that this family has."""
    conditions = (each.name for each in case.subject.family.variants[1:])
    return tuple(name for name in (*features.FEATURES, *conditions) if name in declared.declines)
