"""The block in which every torch op on DTensors goes through its rule."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from hyper_parallel.core.shard.arguments import Args, Kwargs, tensors_in
from hyper_parallel.core.shard.dispatcher import run_rule
from hyper_parallel.core.shard.errors import MissingRuleError
from hyper_parallel.core.shard.registry import RULES, name_of

# These compute nothing from a tensor's values.
_BOOKKEEPING_NAMES = """
    __deepcopy__ __dir__ __format__ __hash__ __len__ __reduce_ex__ __repr__ __setstate__ _is_view backward
    data_ptr detach_ dim element_size get_device is_complex is_conj is_contiguous is_floating_point
    is_inference is_neg is_pinned is_same_size is_shared is_signed ndimension nelement numel register_hook
    register_post_accumulate_grad_hook requires_grad_ result_type retain_grad size storage_offset stride
    untyped_storage
"""
_BOOKKEEPING = {
    torch.autograd.backward,
    torch.autograd.grad,
    *(
        getattr(owner, name)
        for owner in (torch, Tensor)
        for name in _BOOKKEEPING_NAMES.split()
        if hasattr(owner, name)
    ),
}
_ATTRIBUTE_ACCESS = ("__get__", "__set__", "__delete__")
_COMPUTED_ATTRIBUTES = ("H", "mH", "real", "imag")


def strict_layouts() -> AbstractContextManager[Any]:
    """In this block and on this thread, a torch op on DTensors is right with no communication, or raises.

    `redistribute`, `full_tensor` and the backward pass still communicate.
    """
    return _StrictLayouts()


class _StrictLayouts(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if rule := RULES.get(func):
            return run_rule(rule, func, args, kwargs)
        if _is_bookkeeping(func) or not any(isinstance(each, DTensor) for each in tensors_in((args, kwargs))):
            return func(*args, **kwargs)
        raise MissingRuleError(name_of(func))


def _is_bookkeeping(func: Callable[..., Any]) -> bool:
    if getattr(func, "__name__", None) in _ATTRIBUTE_ACCESS:
        return name_of(func) not in _COMPUTED_ATTRIBUTES
    return func in _BOOKKEEPING
