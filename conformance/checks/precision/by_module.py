"""Holds a port's bfloat16 run against the reference, which follows it from module to module."""

from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor

from conformance.checks.precision import norms
from conformance.checks.precision.activations import Layout
from conformance.checks.precision.calls import Key, Run, TracedCall
from conformance.compare.bounds import Expected, distance
from conformance.compare.verdicts import gradient_failure, misfits
from conformance.families.reference import build_reference
from conformance.findings import Failure, Reading, name_ranks
from conformance.judge.locating.port_names import in_both_trees, with_port_name
from conformance.judge.shard_maps import Holdings
from conformance.judge.trial import Trial
from conformance.reference.expectations import expect
from conformance.reference.routing import Routing
from conformance.worker.tracing import INPUT, Point

# Eight roundings, of half a step each.
_LEAST_STEPS = 4


def judge(trial: Trial, holdings: Holdings, call: TracedCall, layouts: list[Layout], runs: list[Run]) -> None:
    subject, routing = trial.case.subject, Routing.joined(each.routing for each in runs)
    given = [layout.assemble(dict(enumerate(each.tensors for each in runs))) for layout in layouts]
    observe = partial(call.in_lockstep, subject, given)
    expected = expect(subject, observe, must_be_finite=False, lazily=True, routing=routing).tensors

    def in_bfloat16(key: Key) -> Tensor:
        with routing.following(torch.bfloat16):
            return observe(build_reference(subject))[key]

    modules, gradients = dict(holdings.reference.named_modules()), {}
    unjudged = () if routing.choices else _mixtures(modules)
    if unjudged:
        trial.notes.append("the router uses no topk, so experts and gradients were not judged in bfloat16")
    for key, tensor in expected.items():
        if isinstance(key, str):
            gradients[key] = tensor
            continue
        shard, point = key
        if f"{point.module}.".startswith(unjudged):
            continue
        tensor.least_steps = _LEAST_STEPS
        _require_close(point, tensor, layouts[shard], runs)
        trial.relies_on(tensor)
        if point.slot == 0 and "Norm" in type(modules[point.module]).__name__:
            _require_exact_statistics(
                point, layouts[shard], given[shard][point], tensor, partial(in_bfloat16, key)
            )
    gradients = {name: each for name, each in gradients.items() if name not in holdings.frozen_by_the_port}
    found = [each.gradients for each in runs]
    if not unjudged and (wrong := misfits(found, holdings.pieces, gradients, "gradients")):
        raise with_port_name(gradient_failure(wrong, len(gradients), "a step in bfloat16"), holdings)


def _mixtures(modules: Iterable[str]) -> tuple[str, ...]:
    """The prefixes of the blocks that hold experts."""
    return tuple(name.removesuffix("experts") for name in modules if name.endswith(".experts"))


def _require_close(point: Point, expected: Expected, layout: Layout, runs: list[Run]) -> None:
    errors = {
        rank: distance(
            runs[rank].tensors[layout.sources[point]].flatten()[own.local],
            expected.value.flatten()[own.whole],
        )
        for rank, own in layout.places[point].items()
    }
    if wrong := [rank for rank, error in errors.items() if not expected.allows(error)]:
        module = (layout.reference.callers[point] if point.slot == INPUT else point.module) or "the model"
        what = f"the input that it makes for {point.module}" if point.slot == INPUT else "its output"
        error = max(errors.values())
        lines = [f"{what} is not the reference's, from the same inputs", expected.describe(error)]
        raise _failure(module, layout, wrong, lines, [expected.reading(module, error)])


def _require_exact_statistics(
    norm: Point, layout: Layout, found: Tensor, exact: Expected, plain: Callable[[], Tensor]
) -> None:
    """`plain` gives what the reference's own norm makes of the same inputs, in bfloat16."""
    shared = norms.shared_error(found, exact.value)
    if shared > norms.MOST_SHARED and shared > norms.MOST_SHARED * norms.shared_error(plain(), exact.value):
        lines = [
            f"each row of its output is off by a common factor, {shared:.0f} times more than by chance",
            "the norm may compute its statistics in bfloat16, where the reference uses float32",
        ]
        raise _failure(norm.module, layout, layout.places[norm], lines, [])


def _failure(
    module: str, layout: Layout, ranks: Iterable[int], lines: list[str], readings: list[Reading]
) -> Failure:
    own = layout.pairing.port_name(module)
    headline = f"in bfloat16, {in_both_trees(module, own)} loses precision, on {name_ranks(ranks)}"
    return Failure("value", module, ranks, "\n".join([headline, *lines]), readings)
