"""bfloat16, module by module, at positions in the thousands.

Over a whole model, bfloat16's errors add up until a bound catches nothing. So each module is compared with
the reference's module on the port's own inputs. A run in high precision first shows where each rank's pieces
of an activation lie, and which activations the port holds in a form of its own. Those are left out.
"""

import contextlib
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from conformance.checks.forward import without_gradients
from conformance.checks.precision import norms
from conformance.checks.precision.lockstep import Lockstep
from conformance.compare.bounds import Expected, distance
from conformance.compare.placement import Placement, placements
from conformance.compare.verdicts import gradient_failure, misfits
from conformance.families.batches import batch_names
from conformance.families.reference import build_reference
from conformance.families.subject import Subject
from conformance.findings import Failure, Reading, Skip, name_ranks
from conformance.judge.programs import Program, judge_program, record_backward_order, take_mean_gradients
from conformance.judge.shard_maps import Holdings, build_and_map
from conformance.judge.trial import Trial
from conformance.reference.expectations import exact_reference, expect, remembered
from conformance.reference.precision import at_least_float32
from conformance.reference.routing import Routing
from conformance.worker import local_state, on_rank
from conformance.worker.module_names import own_names
from conformance.worker.rows import Rows
from conformance.worker.tracing import INPUT, Point, Trace

# Eight roundings, of half a step each.
_LEAST_STEPS = 4
# By data shard, where each rank's piece of each activation lies.
Layout = list[dict[Point, dict[int, Placement]]]


@dataclass
class _Run:
    tensors: dict[Point, Tensor]
    gradients: dict[str, Tensor | None]
    routing: Routing


def run(trial: Trial) -> None:
    subject, shards = trial.case.subject, trial.case.mesh.data_shards
    name = batch_names(subject)[0] if subject.family.batch_builder else "far"
    # A port's own step may cut the batch, and then its modules' calls are not the reference's.
    trains = "train_step" not in trial.hooks
    with trial.on_subject(wide := at_least_float32(subject)):
        holdings = build_and_map(trial)
        judge_program(trial, Program(f"the {name} batch", without_gradients, (name,), rounds_tables=True))
        traces = [
            remembered(
                wide,
                ("trace", shard, shards, trains),
                partial(_trace_reference, wide, shard, shards, name, trains),
            )
            for shard in range(shards)
        ]
        layout = _layout(trial, traces, trial.pool.run(_on_port, name, trains, False))
    with trial.on_subject(narrow := replace(subject, dtype="bfloat16")):
        if problem := remembered(narrow, ("runs", name), partial(_problem_of_reference, narrow, name)):
            raise Skip(f"the reference doesn't run in bfloat16: {problem}")
        trial.build_port()
        runs = trial.pool.run(_on_port, name, trains, trains)
        _judge(trial, holdings, name, trains, layout, runs, traces)


def _judge(
    trial: Trial,
    holdings: Holdings,
    name: str,
    trains: bool,
    layout: Layout,
    runs: list[_Run],
    traces: list[Trace],
) -> None:
    subject, shards = trial.case.subject, len(layout)
    given = [_whole_tensors(layout[shard], runs, traces[shard]) for shard in range(shards)]
    routing = Routing.joined(each.routing for each in runs)

    def observe(model: nn.Module) -> dict[Any, Tensor]:
        seen: dict[Any, Tensor] = {}
        finished = record_backward_order(model)
        for shard in range(shards):
            trace = Lockstep(own_names(model), given[shard])
            _call(trace, model, Rows(subject, shard, shards), name, trains, trains)
            seen |= {(shard, point): trace.tensors[point] for point in given[shard] if point in trace.tensors}
        return seen | (take_mean_gradients(model, shards, finished) if finished else {})

    expected = expect(subject, observe, must_be_finite=False, lazily=True, routing=routing).tensors
    modules = dict(holdings.reference.named_modules())
    for shard, own in enumerate(given):
        for point in (point for point in own if (shard, point) in expected):
            tensor = expected[shard, point]
            tensor.least_steps = _LEAST_STEPS
            if tensor.value.shape == own[point].shape:
                _require_close(point, tensor, layout[shard][point], runs, traces[shard])
                trial.relies_on(tensor)
                if point.slot == 0 and "Norm" in type(modules[point.module]).__name__:
                    plain = partial(_in_bfloat16, subject, routing, observe, (shard, point))
                    _require_exact_statistics(point, tensor, own[point], plain, list(layout[shard][point]))
        if 4 * len(own) < len(traces[shard].tensors):
            trial.notes.append("few of the port's modules are the reference's, so bfloat16 had wide bounds")
    if not any(given):
        raise Skip("none of the port's activations could be matched with the reference's")
    gradients = {
        key: each
        for key, each in expected.items()
        if isinstance(key, str) and key not in holdings.frozen_by_the_port
    }
    if wrong := misfits([each.gradients for each in runs], holdings.pieces, gradients, "gradients"):
        raise gradient_failure(wrong, len(gradients), "a step in bfloat16")
    if not trains:
        trial.notes.append("the port has its own train_step, so its gradients were not judged in bfloat16")


def _require_close(
    point: Point, expected: Expected, places: dict[int, Placement], runs: list[_Run], trace: Trace
) -> None:
    errors = {
        rank: distance(
            runs[rank].tensors[point].flatten()[place.local], expected.value.flatten()[place.whole]
        )
        for rank, place in places.items()
    }
    if wrong := [rank for rank, error in errors.items() if not expected.allows(error)]:
        module = (trace.callers[point] if point.slot == INPUT else point.module) or "the model"
        what = f"the input that it makes for {point.module}" if point.slot == INPUT else "its output"
        error = max(errors.values())
        lines = [
            f"{what} is not what the reference's module gives for the same inputs",
            expected.describe(error),
        ]
        raise _failure(module, wrong, lines, [expected.reading(module, error)])


def _require_exact_statistics(
    point: Point, expected: Expected, found: Tensor, plain: Any, ranks: list[int]
) -> None:
    shared = norms.shared_error(found, expected.value)
    if shared > norms.MOST_SHARED and shared > norms.MOST_SHARED * (
        usual := norms.shared_error(plain(), expected.value)
    ):
        lines = [
            f"whole rows of its output are off by a common factor: {shared:.0f} times what chance gives, and {usual:.1f} in the reference",
            "the norm may compute its statistics in bfloat16, where the reference uses float32",
        ]
        raise _failure(point.module, ranks, lines, [])


def _failure(module: str, ranks: list[int], lines: list[str], readings: list[Reading]) -> Failure:
    headline = f"in bfloat16, {module} loses precision, on {name_ranks(ranks)}"
    return Failure("value", module, ranks, "\n".join([headline, *lines]), readings)


def _in_bfloat16(subject: Subject, routing: Routing, observe: Any, key: object) -> Tensor:
    with routing.following(torch.bfloat16):
        return observe(build_reference(subject))[key]


def _layout(trial: Trial, traces: list[Trace], runs: list[_Run]) -> Layout:
    def of_point(shard: int, point: Point) -> dict[int, Placement]:
        ranks = (rank for rank in trial.ranks_of_shard(shard) if point in runs[rank].tensors)
        return placements({rank: runs[rank].tensors[point] for rank in ranks}, traces[shard].tensors[point])

    return [
        {point: found for point in trace.tensors if (found := of_point(shard, point))}
        for shard, trace in enumerate(traces)
    ]


def _whole_tensors(
    layout: dict[Point, dict[int, Placement]], runs: list[_Run], trace: Trace
) -> dict[Point, Tensor]:
    """An expert's rows may be others than in high precision. Then their count mostly is too."""
    wholes = {}
    for point, places in layout.items():
        pieces = {rank: runs[rank].tensors.get(point) for rank in places}
        if all(piece is not None and piece.shape == places[rank].shape for rank, piece in pieces.items()):
            whole = torch.empty(trace.tensors[point].numel(), dtype=torch.float64)
            for rank, place in places.items():
                whole[place.whole] = runs[rank].tensors[point].flatten()[place.local].double()
            wholes[point] = whole.view(trace.tensors[point].shape)
    return wholes


def _trace_reference(subject: Subject, shard: int, shards: int, name: str, trains: bool) -> Trace:
    trace = Trace(own_names(model := exact_reference(subject)), gradients=False)
    _call(trace, model, Rows(subject, shard, shards), name, trains, False)
    return trace


def _problem_of_reference(subject: Subject, name: str) -> str | None:
    try:
        outputs = without_gradients(build_reference(subject), Rows(subject, 0, 1), name)
    except RuntimeError as error:
        return str(error).partition("\n")[0]
    return None if all(each.isfinite().all() for each in outputs.values()) else "it gives NaN or infinity"


def _on_port(name: str, trains: bool, with_gradients: bool) -> _Run:
    built, routing = on_rank.built(), Routing()
    trace = Trace(built.names, gradients=False)
    with routing.recording() if built.case.subject.dtype == "bfloat16" else contextlib.nullcontext():
        _call(trace, built.model, Rows.of_this_rank(), name, trains, with_gradients)
    return _Run(trace.tensors, local_state.take_gradients() if with_gradients else {}, routing)


def _call(trace: Trace, model: nn.Module, rows: Rows, name: str, trains: bool, with_gradients: bool) -> None:
    batch = rows.batch(name, model)
    with trace.recording(), torch.set_grad_enabled(trains):
        if with_gradients:
            rows.train(model, {name: batch})
        else:
            model.train(trains)(**batch.inputs)
