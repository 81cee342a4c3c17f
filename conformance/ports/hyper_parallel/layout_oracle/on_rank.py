"""What runs on a rank: the only part of the oracle that meets the rules."""

import contextlib
import functools
import warnings
from collections.abc import Sequence
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.graph import GradientEdge
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Replicate

from conformance.plan.cases import PortSpec
from conformance.ports.hyper_parallel.layout_oracle import functions, pieces
from conformance.ports.hyper_parallel.layout_oracle.catalogue import SAMPLE_FUNCTIONS
from conformance.ports.hyper_parallel.layout_oracle.examples import (
    Example,
    Held,
    Observation,
    Op,
    Spread,
    name_after_call,
    name_gradient,
    name_output,
)
from conformance.ports.hyper_parallel.layout_oracle.placements import placements_of, spread_of
from conformance.ports.hyper_parallel.layout_oracle.samples import Slot
from conformance.ports.hyper_parallel.layout_oracle.sampling import meshes_for
from conformance.ports.hyper_parallel.layout_oracle.watchdog import cpu_limit
from conformance.ports.loading import load_port
from hyper_parallel.core.shard import dispatch, rule_for, ruled_functions, strict_layouts

# For one example. DTensor takes milliseconds over most, and seeks a strategy for minutes over a few.
_NATIVE_CPU_SECONDS = 4.0


def prepare(port: PortSpec) -> tuple[list[Op], list[str]]:
    """Builds the meshes. Returns the ruled ops that have samples, and the names of those that have none."""
    for shape in meshes_for(dist.get_world_size()):
        _mesh(shape)
    own_samples = getattr(load_port(port), "rule_samples", {})
    ops, covered = [], set(own_samples)
    functions.own.clear()
    for function, sample_function in own_samples.items():
        form = name = rule_for(function).op_name
        while form in functions.own:  # one rule may serve several functions
            form += "'"
        functions.own[form] = function, sample_function
        ops.append(Op(name, (form,), is_own=True))
        covered.update(getattr(function, overload) for overload in getattr(function, "overloads", tuple)())
    ruled = ruled_functions()
    for name in SAMPLE_FUNCTIONS:
        forms = {form: each for form, each in functions.torch_forms(name).items() if each in ruled}
        ops.append(Op(name, tuple(forms)))
        covered.update(forms.values())
    return ops, sorted({rule.op_name for function, rule in ruled.items() if function not in covered})


def observe(examples: Sequence[Example], natively: bool) -> list[Observation]:
    """`natively`: through DTensor's own dispatch, for which any exception is a refusal."""
    limit = cpu_limit(_NATIVE_CPU_SECONDS) if natively else contextlib.nullcontext()
    with limit, warnings.catch_warnings(action="ignore"):  # of empty shards, mostly
        return [_observe(example, natively) for example in examples]


def _observe(example: Example, natively: bool) -> Observation:
    inputs = [_input(example, number, natively) for number in range(len(example.spreads))]
    # Taken now, since an op in place moves its target to another node.
    edges = {name_gradient(n): GradientEdge(each.grad_fn, 0) for n, each in enumerate(inputs) if each.grad_fn}
    try:
        try:
            with pieces.autocast_for(example.sample):
                result = _call(example, inputs, natively)
        except (ValueError, NotImplementedError) as refusal:
            return Observation(refusal=str(refusal))
        return Observation(tensors=_tensors_seen(example, result, inputs, edges, natively))
    except Exception as error:
        text = f"{type(error).__name__}: {error}"
        return Observation(refusal=text) if natively else Observation(error=text)


def _call(example: Example, inputs: list[DTensor], natively: bool) -> Any:
    function = functions.function_of(example.form)
    args, kwargs = example.sample.arguments_with(inputs)
    if natively:
        return function(*args, **kwargs)
    if example.form in functions.own:  # the block would see only the ops inside a plain Python function
        return dispatch(function, *args, **kwargs)
    with strict_layouts():
        return function(*args, **kwargs)


def _tensors_seen(
    example: Example, result: Any, inputs: list[DTensor], edges: dict[str, GradientEdge], natively: bool
) -> dict[str, Held]:
    outputs = pieces.outputs_of(result, inputs)
    if outputs is None:
        numbers, everywhere = (
            torch.tensor(result, dtype=torch.float64),
            Spread.of(*[None] * len(example.mesh)),
        )
        outputs = [_dtensor(numbers, placements_of(everywhere, example.mesh), example.mesh, numbers)]
    if example.then_reduced:
        outputs = [cast(DTensor, each).redistribute(placements=[Replicate()]) for each in outputs]
    with torch.no_grad():
        seen = {name_output(n): _held(each, natively, inputs) for n, each in enumerate(outputs)}
        seen |= {name_after_call(n): _held(each, natively) for n, each in enumerate(inputs)}
    tracked = {number: output for number, output in enumerate(outputs) if output.requires_grad}
    if tracked and edges:
        incoming = [_incoming(example, number, output) for number, output in tracked.items()]
        gradients = torch.autograd.grad([*tracked.values()], [*edges.values()], incoming, allow_unused=True)
        with torch.no_grad():
            found = zip(edges, gradients, strict=True)
            seen |= {name: _held(each, natively) for name, each in found if each is not None}
    return seen


@functools.cache
def _mesh(shape: tuple[int, ...]) -> DeviceMesh:
    return init_device_mesh("cpu", shape, mesh_dim_names=tuple(f"axis{axis}" for axis in range(len(shape))))


def _coordinate(mesh: tuple[int, ...]) -> tuple[int, ...]:
    return pieces.coordinates(mesh)[dist.get_rank()]


def _dtensor(local: Tensor, placements: Any, mesh: tuple[int, ...], whole: Tensor) -> DTensor:
    return DTensor.from_local(local, _mesh(mesh), placements, shape=whole.shape, stride=whole.stride())


def _input(example: Example, number: int, natively: bool) -> DTensor:
    slot, spread, mesh = example.sample.slots[number], example.spreads[number], example.mesh
    piece = pieces.input_piece(slot, number, example.seed, spread, mesh, _coordinate(mesh))
    if not natively and not example.with_gradients:  # then only its values can have changed
        tensor, local = _reusable_input(slot, number, spread, mesh)
        local.copy_(piece)
        return tensor
    local = piece.clone().requires_grad_(example.with_gradients and piece.is_floating_point())
    return _dtensor(local, placements_of(spread, mesh), mesh, pieces.whole_input(slot, number, example.seed))


@functools.lru_cache(maxsize=1024)
def _reusable_input(slot: Slot, number: int, spread: Spread, mesh: tuple[int, ...]) -> tuple[DTensor, Tensor]:
    """Building a DTensor takes longer than judging most calls."""
    whole = pieces.whole_input(slot, number, 0)
    local = pieces.shard_of(whole, spread, mesh, _coordinate(mesh)).clone(
        memory_format=torch.contiguous_format
    )
    return _dtensor(local, placements_of(spread, mesh), mesh, whole), local


def _incoming(example: Example, number: int, output: Any) -> DTensor:
    """Split as the output is, so that the backward pass needs no collective either."""
    mesh, whole = example.mesh, pieces.whole_gradient(tuple(output.shape), output.dtype, number, example.seed)
    placements = tuple(Replicate() if each.is_partial() else each for each in output.placements)
    spread = spread_of(placements, mesh)
    if spread is None:
        spread, placements = Spread.of(*[None] * len(mesh)), (Replicate(),) * len(mesh)
    local = pieces.shard_of(whole, spread, mesh, _coordinate(mesh))
    return _dtensor(local.clone(memory_format=torch.contiguous_format), placements, mesh, whole)


def _held(tensor: Any, natively: bool, inputs: Sequence[Tensor] = ()) -> Held:
    if not isinstance(tensor, DTensor):
        raise TypeError(f"a result is a {type(tensor).__name__}, not a DTensor")
    mesh = tuple(tensor.device_mesh.shape)
    spread = spread_of(tensor.placements, mesh)
    if spread is not None:
        local = tensor.to_local()
    elif natively:
        spread, local = Spread.of(*[None] * len(mesh)), tensor.full_tensor()
    else:
        raise TypeError(f"the oracle can't read the placements {tensor.placements}")
    traits = pieces.traits_of(tensor, inputs, DTensor.to_local) if inputs and not natively else ()
    # Whichever of the two is wrong must show.
    dtypes = " holding ".join(dict.fromkeys(map(str, (tensor.dtype, local.dtype))))
    return Held(tuple(tensor.shape), spread, dtypes, tuple(local.shape), local.flatten().tolist(), traits)
