"""What runs on a rank for a family: validating its recipe, and noting the ops that its model runs."""

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.overrides import TorchFunctionMode

from conformance.families.batches import batch_names, make_batch
from conformance.families.reference import build_reference
from conformance.findings import Finding
from conformance.plan.cases import Case
from conformance.ports.loading import call_builder, load_port
from hyper_parallel.core.shard import ruled_functions
from hyper_parallel.distributed.tensor_parallel.validation import InvalidRegionError


def validate_recipe(case: Case) -> Finding | None:
    names, sizes = zip(*case.mesh.axes, strict=True)
    mesh = init_device_mesh("cpu", sizes, mesh_dim_names=names)
    options = dict(case.mesh.options) | {"validate": True}
    try:
        call_builder(load_port(case.port).build, build_reference(case.subject), mesh, options)
    except ValueError as error:
        if not isinstance(cause := error.__cause__, InvalidRegionError):
            raise
        return Finding("structure", cause.op or cause.module, tuple(range(mesh.size())), str(error))
    return None


def ops_run(case: Case) -> set[str]:
    """The ruled ops that the reference runs on floating-point tensors, loss included."""
    model = build_reference(case.subject)
    batches = [make_batch(case.subject, name, 0) for name in batch_names(case.subject)]
    calls = [batch.inputs | ({} if batch.labels is None else {"labels": batch.labels}) for batch in batches]
    with torch.no_grad(), _Recorder() as recorder:
        for call in calls:
            model(**call)
    ruled = ruled_functions()
    return {ruled[function].op_name for function in recorder.functions if function in ruled}


class _Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.functions: set[Callable[..., Any]] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _holds_floats([args, list(kwargs.values())]):
            self.functions.add(func)
        return func(*args, **kwargs)


def _holds_floats(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return any(map(_holds_floats, value))
    return isinstance(value, torch.Tensor) and value.is_floating_point()
