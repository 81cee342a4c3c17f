"""A family's recipe under the layout rules, and each rule against the unsplit op."""

from collections.abc import Sequence
from dataclasses import astuple
from typing import Any

from conformance.families.reference import has_experts
from conformance.families.subject import EVERY_RULE
from conformance.findings import Failure
from conformance.judge.trial import Trial
from conformance.ports.built_in import LIBRARY_PORT
from conformance.ports.hyper_parallel.layout_oracle import family
from conformance.ports.hyper_parallel.layout_oracle.examples import Op
from conformance.ports.hyper_parallel.layout_oracle.judging import OpReport, Oracle

_NAMED_IN_A_NOTE = 12

# No family changes a rule, so one report serves them all.
_reports: dict[tuple[Any, ...], OpReport] = {}


def run(trial: Trial) -> Any:
    case = trial.case
    natively = case.rules != LIBRARY_PORT
    wanted = None
    if case.subject.family != EVERY_RULE:
        if finding := trial.pool.run(family.validate_recipe, case)[0]:
            raise Failure(*astuple(finding))
        wanted = trial.pool.run(family.ops_run, case)[0]
        if has_experts(case.subject):
            trial.notes.append("routers and routed experts are not validated: no layout rule sends tokens")
    oracle = Oracle(trial.pool, case.port, case.subject.seed, natively)
    # A port's own ops are in no reference, and it gave their samples to have them judged.
    ops = [op for op in oracle.ops if wanted is None or op.name in wanted or op.is_own]
    reports = _judge(trial, oracle, ops, natively)
    facts = {
        "verdicts": {call: row for each in reports for call, row in each.verdicts.items()},
        "needless": {call: row for each in reports for call, row in each.needless.items()},
        "unjudged": oracle.unjudged,
    }
    own_first = sorted(zip(ops, reports, strict=True), key=lambda pair: not pair[0].is_own)
    if needless := [op.name for op, report in own_first if report.needless]:
        named = ", ".join(needless[:_NAMED_IN_A_NOTE]) + ", ..." * (len(needless) > _NAMED_IN_A_NOTE)
        trial.notes.append(f"{len(needless)} rules refuse some layout that the local op gets right: {named}")
    if oracle.unjudged:
        trial.notes.append(f"rules with no sample function were not judged: {', '.join(oracle.unjudged)}")
    return facts


def _judge(trial: Trial, oracle: Oracle, ops: Sequence[Op], natively: bool) -> list[OpReport]:
    """Goes on after a wrong rule, to name them all."""
    case, reports = trial.case, []
    for op in ops:
        key = (case.port, natively, case.mesh.world_size, case.subject.seed, op)
        reports.append(_reports.get(key) or oracle.judge(op))
        if natively or not reports[-1].wrong:  # torch's stalls would cost every family as much again
            _reports[key] = reports[-1]
    wrong = [(op, report) for op, report in zip(ops, reports, strict=True) if report.wrong]
    if wrong:
        finding = oracle.smallest_finding(*wrong[0])
        others = f"\nalso wrong: {', '.join(op.name for op, _ in wrong[1:])}" if wrong[1:] else ""
        if natively:  # nobody mends these one by one, so one run must show them all
            others += "".join(f"\n  {line}" for _, report in wrong for line in report.in_short())
        raise Failure(finding.kind, finding.where, finding.ranks, finding.message + others)
    return reports
