"""One traced call, on the port or on the reference."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn

from conformance.families.subject import Subject
from conformance.judge.locating.pairing import names_to_trace
from conformance.judge.programs import record_backward_order, take_mean_gradients
from conformance.reference.expectations import exact_reference
from conformance.reference.routing import Routing
from conformance.worker import local_state, on_rank
from conformance.worker.module_names import Names, own_names
from conformance.worker.rows import Rows
from conformance.worker.tracing import Point, Trace

# A data shard and a point of its trace, or the name of a weight for its gradient.
Key = tuple[int, Point] | str


class Run(NamedTuple):
    tensors: dict[Point, Tensor]
    gradients: dict[str, Tensor | None]
    routing: Routing


@dataclass(frozen=True)
class TracedCall:
    batch: str
    trains: bool
    # Those of the port's own modules that stand for some of the reference's.
    own_modules: frozenset[str] = field(default=frozenset(), compare=False)

    def trace_reference(self, subject: Subject, shards: int) -> list[Trace]:
        model = exact_reference(subject)
        traces = [Trace(own_names(model), gradients=False) for _ in range(shards)]
        for shard, trace in enumerate(traces):
            with (routing := Routing()).recording():
                self._call(trace, model, Rows(subject, shard, shards), with_gradients=False)
            if routing.choices:
                _leave_out_routed_rows(trace, routing)
        return traces

    def trace_port(self) -> dict[Point, Tensor]:
        trace = Trace(names_to_trace(self.own_modules), gradients=False)
        self._call(trace, on_rank.built().model, Rows.of_this_rank(), with_gradients=False)
        return trace.tensors

    def run_port(self) -> Run:
        trace, routing = Trace(names_to_trace(self.own_modules), gradients=False), Routing()
        with routing.recording():
            self._call(trace, on_rank.built().model, Rows.of_this_rank(), self.trains)
        return Run(trace.tensors, local_state.take_gradients() if self.trains else {}, routing)

    def in_lockstep(
        self, subject: Subject, given: Sequence[Mapping[Point, Tensor]], reference: nn.Module
    ) -> dict[Key, Tensor]:
        """Each of the reference's modules gets what the port's got, so errors can't add up."""
        seen: dict[Key, Tensor] = {}
        finished = record_backward_order(reference)
        for shard, own in enumerate(given):
            trace = _Lockstep(own_names(reference), own)
            self._call(trace, reference, Rows(subject, shard, len(given)), self.trains)
            seen.update(
                {
                    (shard, point): tensor
                    for point, tensor in trace.tensors.items()
                    if trace.fits(point, tensor)
                }
            )
        seen.update(take_mean_gradients(reference, len(given), finished).items() if finished else ())
        return seen

    def _call(self, trace: Trace, model: nn.Module, rows: Rows, with_gradients: bool) -> None:
        batch = rows.batch(self.batch, model)
        with trace.recording(), torch.set_grad_enabled(self.trains):
            if with_gradients:
                rows.train(model, {self.batch: batch})
            else:
                rows.call(model, batch.inputs, training=self.trains)


def _leave_out_routed_rows(trace: Trace, routing: Routing) -> None:
    """In bfloat16 a router breaks ties otherwise, and then an expert's call has other tokens."""
    token_counts = {len(scores) for calls in routing.choices.values() for scores, _ in calls}
    called_again = {point.module for point in trace.tensors if point.call > 1}
    trace.tensors = {
        point: tensor
        for point, tensor in trace.tensors.items()
        if tensor.ndim > 2 or (tensor.shape[:1].numel() in token_counts and point.module not in called_again)
    }


class _Lockstep(Trace):
    """Records the model's own value at each point, and goes on with the `given` one."""

    def __init__(self, names: Names, given: Mapping[Point, Tensor]) -> None:
        super().__init__(names, gradients=False)
        self._given = given

    def fits(self, point: Point, tensor: Tensor) -> bool:
        return point in self._given and self._given[point].shape == tensor.shape

    def _record(self, point: Point, tensor: Tensor) -> None:
        super()._record(point, tensor)
        strides = zip(tensor.stride(), tensor.shape, strict=True)
        if self.fits(point, tensor) and not any(stride == 0 and size > 1 for stride, size in strides):
            tensor.data.copy_(self._given[point])  # in place, so that a residual follows too
