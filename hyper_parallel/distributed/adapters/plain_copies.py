"""Copies of a split model's modules without their hooks and wrappers, which refer to the whole model."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from hyper_parallel.distributed.weights.parameters import whole_of


def whole_copy(module: nn.Module, memo: Any = None) -> nn.Module:
    """Every rank that holds `module` calls this. It serves as a `__deepcopy__`."""
    return _copy(module, lambda tensor: whole_of(tensor).clone())


def empty_copy(module: nn.Module) -> nn.Module:
    """On the meta device."""
    return _copy(module, lambda tensor: tensor.detach().to("meta"))


def _copy(module: nn.Module, values: Callable[[Tensor], Tensor]) -> nn.Module:
    kind: Any = next(each for each in type(module).__mro__ if not issubclass(each, FSDPModule))
    nn.Module.__init__(made := kind.__new__(kind))
    for name, value in vars(module).items():
        if not name.startswith("_") and name not in ("forward", *module._parameters):
            vars(made)[name] = value
    for name, weight in module._parameters.items():  # also those that are None
        made._parameters[name] = (
            None if weight is None else nn.Parameter(values(weight), weight.requires_grad)
        )
    for name, buffer in module._buffers.items():
        made._buffers[name] = None if buffer is None else values(buffer)
    made._non_persistent_buffers_set.update(module._non_persistent_buffers_set)
    made._modules.update({name: _copy(child, values) for name, child in module.named_children()})
    return made
