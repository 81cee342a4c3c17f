"""Tries whether a wrong module computes what the reference's would after a slip in converting the weights."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from transformers import Cache

from conformance.compare.agreement import Fit
from conformance.judge.locating.fused_rows import misread_fusions
from conformance.judge.locating.slips import simple_slips
from conformance.judge.locating.traces import Comparison, Replay
from conformance.judge.trial import Trial
from conformance.reference.expectations import exact_reference
from conformance.worker.tensors import float_tensors
from conformance.worker.tracing import Point


def explain_by_a_slip(
    trial: Trial, replay: Replay, comparison: Comparison, module: str, point: Point
) -> list[str]:
    """`module` made the first wrong tensor, at `point`. No lines if no slip gives the port's values."""
    if (holdings := comparison.holdings) is None or point.call > 1:
        return []
    reference = exact_reference(trial.case.subject)
    # A single layer is rarely mixed up with itself alone.
    is_leaf = not any(
        True for child in reference.get_submodule(module).children() for _ in child.parameters()
    )
    scope = module.rpartition(".")[0] if is_leaf and "." in module else module
    if (output := _wrong_output_around(scope, comparison)) is None:
        return []
    if comparison.expected[output].bound > comparison.expected[output].scale / 4:  # any slip might fit
        return []
    block = reference.get_submodule(output.module)
    args, kwargs = _first_call(block, reference, replay)
    weights = {
        name: weight.detach()
        for name, weight in holdings.reference.named_parameters()
        if name.startswith(f"{scope}.") and name.count(".") <= scope.count(".") + 2
    }
    for slip in chain(simple_slips(weights, holdings), misread_fusions(weights, holdings, trial.case.mesh)):
        with torch.no_grad(), _with_weights(reference, slip.weights()):
            value = next(iter(float_tensors(block(*args, **kwargs)).values()))
        expected = replace(comparison.expected[output], value=value.double())
        if comparison.fit(comparison.found[output], expected).fit in (Fit.AGREES, Fit.PARTIAL):
            what, *rows = slip.lines()
            return [f"its values are those of a slip in converting the weights: {what}", *rows]
    return []


def _wrong_output_around(module: str, comparison: Comparison) -> Point | None:
    """Of the innermost module whose output the port shows."""
    while module:
        link = comparison.links.get(output := Point(module, 1, 0))
        if link and link.agreement.fit is not Fit.UNKNOWN:
            return output if link.agreement.fit is Fit.WRONG else None
        module = module.rpartition(".")[0]
    return None


def _first_call(block: nn.Module, reference: nn.Module, replay: Replay) -> tuple[Any, dict[str, Any]]:
    """Without the cache, which is empty then, and which each repeat of the call would add to."""
    calls = []
    with block.register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True):
        replay.on_reference(reference)
    return tree_map_only(Cache, lambda _: None, calls[0])


@contextlib.contextmanager
def _with_weights(model: nn.Module, weights: Mapping[str, Tensor]) -> Iterator[None]:
    kept = {name: model.get_parameter(name).data for name in weights}
    for name, values in weights.items():
        model.get_parameter(name).data = values.to(kept[name].dtype)
    yield
    for name, values in kept.items():
        model.get_parameter(name).data = values
