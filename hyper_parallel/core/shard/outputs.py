"""What the dispatcher knows of one result of a kind of call, before the local op runs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from hyper_parallel.core.layout import Layout
from hyper_parallel.core.shard.dtensors import Spec, layout_of, make_spec
from hyper_parallel.core.shard.operands import Operand
from hyper_parallel.core.shard.ops.parallel_ops import DistributedOp
from hyper_parallel.core.shard.ops.pending import SUMS, must_not_round, rounds
from hyper_parallel.core.shard.versions import wrap_as_view_of, wrap_with_versions_of


class Summand(NamedTuple):
    """An input whose pending sum stays pending in the result."""

    name: str
    axis: str
    reduction: str
    dtype: torch.dtype


@dataclass
class Output:
    """`base`: the number of the input whose memory it shares, as the unsplit op's would.

    Autograd knows of that if `is_view`.
    """

    rule: DistributedOp
    mesh: DeviceMesh
    layout: Layout
    shape: torch.Size
    own_shape: tuple[int, ...]
    stride: tuple[int, ...]
    is_contiguous: bool
    base: int | None
    is_view: bool
    summands: list[Summand]
    _specs: dict[torch.dtype, Spec] = field(default_factory=dict)

    def spec(self, dtype: torch.dtype) -> Spec:
        """Only the local result knows the dtype, which autocast may change."""
        spec = self._specs.get(dtype)
        if spec is None:
            self.check_dtype(dtype)
            spec = self._specs[dtype] = make_spec(self.mesh, self.layout, self.shape, self.stride, dtype)
        return spec

    def check_dtype(self, dtype: torch.dtype) -> None:
        """No rule sees the casts of type promotion, of a narrower target in place, or of autocast."""
        for summand in self.summands:
            if rounds(summand.dtype, dtype):
                error = must_not_round(*summand, dtype)
                raise self.rule.refusal(error.problem, error.remedy)

    def wrap_alias(self, local: Tensor, tensors: Sequence[Tensor]) -> DTensor:
        assert self.base is not None
        wrap = wrap_as_view_of if self.is_view else wrap_with_versions_of
        return wrap(tensors[self.base], local, self.spec(local.dtype))


def plan_output(
    rule: DistributedOp,
    mesh: DeviceMesh,
    layout: Layout,
    whole: Tensor,
    tensors: Sequence[Tensor],
    inputs: Sequence[Tensor],
) -> Output:
    """`whole` is the unsplit op's result on `inputs`, the meta tensors that stand for `tensors`."""
    given = list(map(layout_of, tensors))
    if not layout.has_mesh_of(next(filter(None, given))) or layout.ndim != whole.ndim:
        raise RuntimeError(
            f"{rule.op_name}: its rule gives {layout} for a result of shape {tuple(whole.shape)} on {mesh}"
        )
    result = Operand(layout, tuple(whole.shape), whole.dtype, tuple(mesh.get_coordinate() or ()))
    storage = whole.untyped_storage()
    base = next((number for number, each in enumerate(inputs) if each.untyped_storage() is storage), None)
    is_computed = base is None or whole._version > 0  # a view casts nothing, and an op in place may
    summands = [
        Summand(f"input {number + 1}" if number else "input", axis, reduction, tensors[number].dtype)
        for number, held in enumerate(given)
        for axis, reduction in (held.pending.items() if held else ())
        if is_computed and reduction in SUMS and axis in layout.pending
    ]
    output = Output(
        rule,
        mesh,
        layout,
        whole.shape,
        result.own_shape_of(layout, whole.shape),
        whole.stride(),
        whole.is_contiguous(),
        base,
        is_view=base is not None and (whole._base is not None or whole is inputs[base]),
        summands=summands,
    )
    output.check_dtype(whole.dtype)  # now, since an op in place must not begin
    return output
