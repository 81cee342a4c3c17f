"""Runs the reference so that each of its modules gets what the port's module got. Errors then can't add up."""

from collections.abc import Mapping

from torch import Tensor

from conformance.worker.module_names import Names
from conformance.worker.tracing import Point, Trace


class Lockstep(Trace):
    """Records the model's own value at each point, and goes on with the `given` one."""

    def __init__(self, names: Names, given: Mapping[Point, Tensor]) -> None:
        super().__init__(names, gradients=False)
        self._given = given

    def _record(self, point: Point, tensor: Tensor) -> None:
        super()._record(point, tensor)
        given = self._given.get(point)
        is_expanded = any(
            stride == 0 and size > 1 for stride, size in zip(tensor.stride(), tensor.shape, strict=True)
        )
        if given is not None and given.shape == tensor.shape and not is_expanded:
            tensor.data.copy_(given)  # in place, so that a residual that is the same tensor follows too
