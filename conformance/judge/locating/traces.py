"""Runs both sides again under a trace, and finds which of the reference's tensors the port has too."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from conformance.compare.agreement import Agreement, Fit, agreement, may_make_up
from conformance.compare.bounds import Expected, distance, largest
from conformance.compare.divergence import Link
from conformance.findings import Failure, Reading, Refusal, Skip
from conformance.judge.locating.pairing import Pairing, View, names_to_trace
from conformance.judge.shard_maps import Holdings, partial_shard_map
from conformance.judge.trial import Trial
from conformance.reference.expectations import expect
from conformance.reference.routing import Routing
from conformance.worker import on_rank
from conformance.worker.module_names import own_names
from conformance.worker.tracing import LineageTrace, Point, Trace

ByRank = dict[int, Tensor]
Traced = Mapping[int, Mapping[Point, Tensor]]


@dataclass(frozen=True)
class Replay:
    """The calls that showed the fault. `on_port` must pickle; `rank` is one on which it showed."""

    on_reference: Callable[[nn.Module], object]
    on_port: Callable[[], object]
    rank: int
    # Brings a new reference to where the port is, unseen by the trace.
    catch_up: Callable[[nn.Module], object] = lambda reference: None


@dataclass
class Comparison:
    """All by the reference's points. `found` has the ranks' tensors, from the port's `modules`."""

    trace: LineageTrace
    expected: dict[Point, Expected]
    teamings: list[list[list[int]]]
    holdings: Holdings | None = None
    pairing: Pairing | None = None
    links: dict[Point, Link[Point]] = field(default_factory=dict)
    readings: dict[Point, Reading] = field(default_factory=dict)
    found: dict[Point, ByRank] = field(default_factory=dict)
    modules: dict[Point, str] = field(default_factory=dict)

    def fit(self, found: ByRank, expected: Expected) -> Agreement:
        return agreement(found, expected, _defined(expected.value, self.trace.masks), self.teamings)

    def port_name(self, module: str) -> str | None:
        traced = (own for point, own in self.modules.items() if point.module == module)
        return next(traced, None) or (self.pairing.port_name(module) if self.pairing else None)


def compare_traces(trial: Trial, replay: Replay, *, gradients: bool) -> Comparison:
    traces: list[LineageTrace] = []

    def observe(reference: nn.Module) -> dict[Point, Tensor]:
        replay.catch_up(reference)
        trace = (Trace if traces else LineageTrace)(own_names(reference), gradients=gradients)
        with trace.recording():
            replay.on_reference(reference)
        traces.extend([trace] if isinstance(trace, LineageTrace) else [])
        defined = {point: _defined(tensor, trace.masks) for point, tensor in trace.tensors.items()}
        return {point: tensor.masked_fill(~defined[point], 0) for point, tensor in trace.tensors.items()}

    expected = expect(trial.case.subject, observe, must_be_finite=False)
    ranks = trial.ranks_of_shard(trial.case.mesh.data_shard(replay.rank))
    comparison = Comparison(traces[0], expected.tensors, trial.case.mesh.teamings(ranks))
    by_rank: dict[int, dict[Point, Tensor]] = {}
    try:
        everywhere = trial.pool.run(_trace_port, replay.on_port, gradients, expected.routing)
        by_rank = {rank: everywhere[rank] for rank in ranks}
        # After the trace, since it may build the port anew.
        comparison.holdings = partial_shard_map(trial)
        comparison.pairing = Pairing.of(trial, comparison.holdings)
    except (Failure, Refusal, Skip):  # the fault is found already, and only its place stays unknown
        if not by_rank:
            return comparison
    if gradients:
        _undo_loss_factor(by_rank, expected.tensors)
    for point, sources in _in_order_of_pass(traces[0], gradients):
        comparison.links[point] = Link(torch.empty(0), sources, Agreement(Fit.UNKNOWN))
        if tensor := expected.tensors.get(point):
            fit = _best_fit(comparison, point, by_rank)
            defined = _defined(tensor.value, traces[0].masks)
            if errors := _errors_of_whole_copies(comparison.found[point].values(), tensor, defined):
                comparison.readings[point] = tensor.reading(point.module or "the model", max(errors))
            if fit.fit is Fit.AGREES and not tensor.bound < tensor.scale:  # zeros would agree too
                fit = Agreement(Fit.UNKNOWN)
            comparison.links[point] = Link(tensor.value, sources, fit)
    return comparison


def _best_fit(comparison: Comparison, point: Point, by_rank: Traced) -> Agreement:
    """Among the port's own modules, one that agrees. Or else the outermost whose shapes allow a verdict."""
    expected = comparison.expected[point]
    comparison.found[point] = {rank: own[point] for rank, own in by_rank.items() if point in own}
    best = comparison.fit(comparison.found[point], expected)
    pairing = comparison.pairing
    for views in pairing.views(point) if pairing and best.fit is Fit.UNKNOWN else ():
        if not (found := _seen_through(views, by_rank, point.gradient)):
            continue
        # The forward pass is right, so where it differs the port's module has a form of its own.
        if point.gradient:
            values = comparison.expected[point._replace(gradient=False)]
            if comparison.fit(_seen_through(views, by_rank, False), values).fit in (Fit.WRONG, Fit.UNKNOWN):
                continue
        fit, module = comparison.fit(found, expected), views[min(found)].module
        is_comparable = (
            pairing and not pairing.has_experts(point.module) and may_make_up(found.values(), expected.value)
        )
        if fit.fit is Fit.UNKNOWN or (fit.fit is Fit.WRONG and not is_comparable):
            continue
        is_better = fit.fit is Fit.AGREES or (
            fit.fit is Fit.PARTIAL and comparison.modules.get(point) == module
        )
        if best.fit is Fit.UNKNOWN or is_better:
            best, comparison.found[point], comparison.modules[point] = fit, found, module
        if best.fit is Fit.AGREES:
            break
    return best


def _seen_through(views: Mapping[int, View], by_rank: Traced, gradient: bool) -> ByRank:
    """Empty unless every rank that has the tensor has it in this form."""
    traced = {
        rank: by_rank[rank].get(views[rank].point._replace(gradient=gradient))
        for rank in views.keys() & by_rank.keys()
    }
    seen = {rank: views[rank].of(tensor) for rank, tensor in sorted(traced.items()) if tensor is not None}
    found = {rank: tensor for rank, tensor in seen.items() if tensor is not None}
    return found if len(found) == len(seen) else {}


def _undo_loss_factor(by_rank: Mapping[int, dict[Point, Tensor]], expected: Mapping[Point, Expected]) -> None:
    """An engine may scale the loss, and make up for it at the weights."""
    output = Point("", 1, 0, gradient=True)
    peak = max((largest(own[output]) for own in by_rank.values() if output in own), default=0.0)
    if peak and output in expected and not expected[output].allows(abs(peak - expected[output].scale)):
        for own in by_rank.values():
            own.update(
                {
                    point: each.double() * (expected[output].scale / peak)
                    for point, each in own.items()
                    if point.gradient
                }
            )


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
    trace = Trace(names_to_trace(), gradients=gradients)
    with trace.recording(), on_rank.following(routing):
        run()
    return trace.tensors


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
