"""A port that returns the model as it is agrees with the reference everywhere, and is no parallel port."""

from conformance.findings import Failure
from conformance.judge.shard_maps import Holdings
from conformance.judge.trial import Trial
from conformance.ranks.journal import Call
from conformance.worker import logits


def idle_axes(trial: Trial, holdings: Holdings, journals: list[list[Call]]) -> list[str]:
    """Those along which the port splits no weight, and exchanges nothing in the step of `journals`."""
    mesh = trial.case.mesh
    groups = {frozenset(call.members) for journal in journals for call in journal if _moves_data(trial, call)}

    def is_used(line: list[int]) -> bool:
        return any(len(group.intersection(line)) > 1 for group in groups) or any(
            not holdings.hold_the_same(line[0], rank) for rank in line[1:]
        )

    asked = (axis for axis, size in mesh.axes if size > 1 and axis not in trial.port.declared.leaves_alone)
    return [axis for axis in asked if not any(map(is_used, mesh.lines_along(axis)))]


def idle_failure(trial: Trial, axis: str) -> Failure:
    lines = [
        f"the port does nothing along {axis}: it splits no weight, and exchanges nothing in training",
        f'if that is meant, declare leaves_alone=["{axis}"]',
    ]
    return Failure("structure", axis, range(trial.pool.world_size), "\n".join(lines))


def is_bookkeeping(trial: Trial, call: Call) -> bool:
    """The judge's own joining of split logits counts as such."""
    return any(file in call.caller for file in (*trial.port.bookkeeping, logits.__file__))


def _moves_data(trial: Trial, call: Call) -> bool:
    return call.op != "barrier" and not is_bookkeeping(trial, call)
