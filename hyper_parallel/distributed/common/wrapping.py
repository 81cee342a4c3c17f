"""Changing what a module does, while it keeps its class, its name and its signature."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

from torch import nn

from hyper_parallel.distributed.common.hub_kernels import keep_kernels_off

Forward = Callable[..., Any]
# The attribute of a module whose class's own `forward` no longer runs, or not on its real inputs and parts.
COMPUTES_OTHERWISE = "_hyper_parallel_computes_otherwise"


class _Wrapped(functools.partial[Any]):
    """A `forward` of ours."""


def wrap_forward(module: nn.Module, wrapper: Forward) -> None:
    """`wrapper(forward, *args, **kwargs)` runs inside all hooks, also those that are added later."""
    keep_kernels_off(module)
    wrapped = _Wrapped(wrapper, module.forward)
    vars(wrapped)["__wrapped__"] = module.forward  # `generate` reads the signature
    vars(module)["forward"] = wrapped


def installed_forwards(model: nn.Module) -> dict[nn.Module, Forward]:
    return {module: module.forward for module in model.modules() if isinstance(module.forward, _Wrapped)}


def still_runs(forward: Forward, module: nn.Module) -> bool:
    """False if a method has taken its place. Any other callable is taken for a wrapper around it."""
    innermost = inspect.unwrap(module.forward, stop=lambda each: each is forward)
    return innermost is forward or not isinstance(module.forward, MethodType)


def as_keywords(forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    if not args:
        return kwargs
    return dict(zip(inspect.signature(forward).parameters, args, strict=False), **kwargs)


def in_asked_form(output: Any, return_dict: bool | None, config: Any) -> Any:
    return output if (config.return_dict if return_dict is None else return_dict) else output.to_tuple()


@contextmanager
def changed(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)
