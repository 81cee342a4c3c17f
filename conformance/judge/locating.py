"""After a value has come out wrong, runs both sides again under a trace and names the module at fault."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from conformance.compare.agreement import Agreement, Fit, agreement
from conformance.compare.bounds import Expected, distance
from conformance.compare.divergence import Link, first_divergence, misfits_behind
from conformance.findings import Failure, Reading, name_ranks
from conformance.judge.trial import Trial
from conformance.reference.expectations import expect
from conformance.reference.routing import Routing
from conformance.worker import on_rank
from conformance.worker.module_names import own_names
from conformance.worker.tracing import INPUT, LineageTrace, Point, Trace


@dataclass(frozen=True)
class Replay:
    """The calls that showed the fault. `on_port` must pickle; `rank` is one on which it showed."""

    on_reference: Callable[[nn.Module], object]
    on_port: Callable[[], object]
    rank: int
    # Brings a new reference to where the port is, unseen by the trace.
    catch_up: Callable[[nn.Module], object] = lambda reference: None


def locate_forward(trial: Trial, replay: Replay, failure: Failure) -> Failure:
    trace, links, readings = _compare_traces(trial, replay, gradients=False)
    point = first_divergence(links, _outputs_of("", links))
    # Parts of a sum are far from the reference in a right port too.
    told = [
        reading
        for at, reading in readings.items()
        if at == point or (at.slot == 0 and links[at].agreement.fit in (Fit.AGREES, Fit.WRONG))
    ]
    first = failure.finding
    failure = Failure(first.kind, first.where, first.ranks, first.message, told or first.readings)
    module = point and (trace.callers[point] if point.slot == INPUT else point.module)
    if point is None or not module:
        return failure
    subject = f"the input that it makes for {point.module}" if point.slot == INPUT else "its output"
    return _at_module(module, subject, links[point].agreement, failure)


def locate_backward(trial: Trial, replay: Replay, failure: Failure, right_parameters: set[str]) -> Failure:
    """`failure` names the first wrong parameter. It stands if the gradient that reaches that one is right."""
    trace, links, _ = _compare_traces(trial, replay, gradients=True)

    ends = _outputs_of(failure.finding.where.rpartition(".")[0], links)
    owners = {parameter.rpartition(".")[0] for parameter in right_parameters}
    # A port may scale its activations' gradients and undo that at the weights. Then they tell nothing.
    is_readable = not any(
        point.module in owners and point.slot != INPUT and links[point].agreement.fit is Fit.WRONG
        for point in misfits_behind(links, ends)
    )
    if not is_readable or (point := first_divergence(links, ends)) is None:
        return failure
    module = point.module if point.slot == INPUT else trace.callers[point._replace(gradient=False)]
    if not module:
        return failure
    if (first := failure.finding).where.startswith(f"{module}."):
        line = (
            f"the gradient that reaches it is not the reference's either: the cause may be later in {module}"
        )
        return Failure("value", first.where, first.ranks, f"{first.message}\n{line}", first.readings)
    subject = (
        "the gradient of its input" if point.slot == INPUT else f"the gradient that it gives {point.module}"
    )
    return _at_module(module, subject, links[point].agreement, failure)


def _outputs_of(module: str, points: Iterable[Point]) -> list[Point]:
    return [point for point in points if point.module == module and point.slot != INPUT]


def _at_module(module: str, subject: str, found: Agreement, failure: Failure) -> Failure:
    if found.fit is Fit.PARTIAL:
        lines = [
            f"{subject} is only a part: the ranks' values sum to the reference's, so a reduction is missing"
        ]
    else:
        lines = [f"{subject} is wrong, from inputs that agree", *found.details]
    headline = f"first divergence: {module}, on {name_ranks(found.ranks)}"
    message = "\n".join([headline, *lines, failure.finding.message])
    return Failure("value", module, found.ranks, message, failure.finding.readings)


def _compare_traces(
    trial: Trial, replay: Replay, *, gradients: bool
) -> tuple[LineageTrace, dict[Point, Link[Point]], dict[Point, Reading]]:
    traces: list[LineageTrace] = []

    def observe(reference: nn.Module) -> dict[Point, Tensor]:
        replay.catch_up(reference)
        trace = (Trace if traces else LineageTrace)(own_names(reference), gradients=gradients)
        with trace.recording():
            replay.on_reference(reference)
        traces.extend([trace] if isinstance(trace, LineageTrace) else [])
        defined = {point: _defined(tensor, trace.masks) for point, tensor in trace.tensors.items()}
        wanted = (point for point in trace.tensors if point.gradient == gradients)
        return {point: trace.tensors[point].masked_fill(~defined[point], 0) for point in wanted}

    expected = expect(trial.case.subject, observe, must_be_finite=False)
    try:
        by_rank = trial.pool.run(_trace_port, replay.on_port, gradients, expected.routing)
    except Failure:  # the fault is found already, and only its place stays unknown
        return traces[0], {}, {}
    mesh = trial.case.mesh
    ranks = trial.ranks_of_shard(mesh.data_shard(replay.rank))
    links, readings = {}, {}
    for point, sources in _in_order_of_pass(traces[0], gradients):
        links[point] = Link(torch.empty(0), sources, Agreement(Fit.UNKNOWN))
        if tensor := expected.tensors.get(point):
            found = {rank: by_rank[rank][point] for rank in ranks if point in by_rank[rank]}
            defined = _defined(tensor.value, traces[0].masks)
            fit = agreement(found, tensor, defined, mesh.teamings(ranks))
            if errors := _errors_of_whole_copies(found.values(), tensor, defined):
                readings[point] = tensor.reading(point.module or "the model", max(errors))
            if fit.fit is Fit.AGREES and not tensor.bound < tensor.scale:  # zeros would agree too
                fit = Agreement(Fit.UNKNOWN)
            links[point] = Link(tensor.value, sources, fit)
    return traces[0], links, readings


def _errors_of_whole_copies(found: Iterable[Tensor], expected: Expected, defined: Tensor) -> list[float]:
    whole = (tensor.reshape(defined.shape) for tensor in found if tensor.numel() == defined.numel())
    return [distance(tensor[defined], expected.value[defined]) for tensor in whole]


def _in_order_of_pass(trace: LineageTrace, gradients: bool) -> Iterator[tuple[Point, frozenset[Point]]]:
    if not gradients:
        yield from trace.sources.items()
        return
    users = defaultdict(set)
    for point, sources in trace.sources.items():
        for source in sources:
            users[source].add(point._replace(gradient=True))
    for point in reversed(trace.sources):
        yield point._replace(gradient=True), frozenset(users[point])


def _trace_port(run: Callable[[], object], gradients: bool, routing: Routing) -> dict[Point, Tensor]:
    trace = Trace(on_rank.built().names, gradients=gradients)
    with trace.recording(), on_rank.following(routing):
        run()
    return {point: tensor for point, tensor in trace.tensors.items() if point.gradient == gradients}


def _defined(tensor: Tensor, masks: list[Tensor]) -> Tensor:
    """False at padded positions, for a tensor that is laid out by rows and positions."""
    for mask in (mask for mask in masks if mask.ndim == 2):
        for real in (
            mask,
            mask.flatten(),
            mask[:, None].expand(-1, tensor.shape[1] if tensor.ndim > 3 else 1, -1),
        ):
            if tensor.shape[: real.ndim] == real.shape:
                return real.reshape(real.shape + (1,) * (tensor.ndim - real.ndim)).expand(tensor.shape)
    return torch.ones(tensor.shape, dtype=torch.bool)
