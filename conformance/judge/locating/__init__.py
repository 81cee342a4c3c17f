"""After a value has come out wrong, names the module at fault, in the reference's tree and in the port's."""

from collections.abc import Iterable

from conformance.compare.agreement import Fit
from conformance.compare.divergence import first_divergence, misfits_behind
from conformance.findings import Failure, name_ranks
from conformance.judge.locating.conversion import explain_by_a_slip
from conformance.judge.locating.port_names import in_both_trees
from conformance.judge.locating.traces import Comparison, Replay, compare_traces
from conformance.judge.trial import Trial
from conformance.worker.tracing import INPUT, Point

__all__ = ["Replay", "locate_backward", "locate_forward"]


def locate_forward(trial: Trial, replay: Replay, failure: Failure, *, seeks_slips: bool = False) -> Failure:
    """`seeks_slips`: the weights are still those that the port was built with."""
    comparison = compare_traces(trial, replay, gradients=False)
    links = comparison.links
    point = first_divergence(links, _outputs_of("", links))
    # Parts of a sum are far from the reference in a right port too.
    told = [
        reading
        for at, reading in comparison.readings.items()
        if at == point or (at.slot == 0 and links[at].agreement.fit in (Fit.AGREES, Fit.WRONG))
    ]
    first = failure.finding
    failure = Failure(first.kind, first.where, first.ranks, first.message, told or first.readings)
    module = point and (comparison.trace.callers[point] if point.slot == INPUT else point.module)
    if point is None and _has_right_pieces(comparison):
        return failure.with_line(
            "each rank's piece of the output is right, but they are not in the ranks' order"
        )
    if point is None or not module:
        return failure
    subject = "its output"
    if point.slot == INPUT:
        subject = f"the input that it makes for {_in_both_trees(point.module, comparison)}"
    is_wrong = links[point].agreement.fit is Fit.WRONG
    slip = explain_by_a_slip(trial, replay, comparison, module, point) if seeks_slips and is_wrong else []
    return _at_module(module, subject, point, comparison, failure, slip)


def locate_backward(trial: Trial, replay: Replay, failure: Failure, right_parameters: set[str]) -> Failure:
    """`failure` names the first wrong parameter. It stands if the gradient that reaches that one is right."""
    comparison = compare_traces(trial, replay, gradients=True)
    links = comparison.links
    ends = _outputs_of(failure.finding.where.rpartition(".")[0], links)
    owners = {parameter.rpartition(".")[0] for parameter in right_parameters}
    # A port may scale its activations' gradients and undo that at the weights. Then they tell nothing.
    is_readable = not any(
        point.module in owners and point.slot != INPUT and links[point].agreement.fit is Fit.WRONG
        for point in misfits_behind(links, ends)
    )
    if not is_readable or (point := first_divergence(links, ends)) is None:
        return failure
    module = point.module if point.slot == INPUT else comparison.trace.callers[point._replace(gradient=False)]
    if not module:
        return failure
    if failure.finding.where.startswith(f"{module}."):
        return failure.with_line(
            "the gradient that reaches it is not the reference's either: "
            f"the cause may be later in {_in_both_trees(module, comparison)}"
        )
    subject = "the gradient of its input"
    if point.slot != INPUT:
        subject = f"the gradient that it gives {_in_both_trees(point.module, comparison)}"
    return _at_module(module, subject, point, comparison, failure)


def _has_right_pieces(comparison: Comparison) -> bool:
    link, pieces = comparison.links.get(output := Point("", 1, 0)), comparison.found.get(output, {}).values()
    return (
        link is not None
        and link.agreement.fit is Fit.AGREES
        and all(each.numel() < link.value.numel() for each in pieces)
    )


def _outputs_of(module: str, points: Iterable[Point]) -> list[Point]:
    return [point for point in points if point.module == module and point.slot != INPUT]


def _in_both_trees(module: str, comparison: Comparison) -> str:
    return in_both_trees(module, comparison.port_name(module))


def _at_module(
    module: str,
    subject: str,
    point: Point,
    comparison: Comparison,
    failure: Failure,
    cause: Iterable[str] = (),
) -> Failure:
    found = comparison.links[point].agreement
    if found.fit is Fit.PARTIAL:
        lines = [
            f"{subject} is only a part: the ranks' values sum to the reference's, so a reduction is missing"
        ]
    else:
        lines = [f"{subject} is wrong, from inputs that agree", *found.details]
    headline = f"first divergence: {_in_both_trees(module, comparison)}, on {name_ranks(found.ranks)}"
    message = "\n".join([headline, *lines, *cause, failure.finding.message])
    return Failure("value", module, found.ranks, message, failure.finding.readings)
