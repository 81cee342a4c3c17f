"""Functions and their samples by name, so that examples cross between processes."""

from collections.abc import Callable
from typing import Any

import torch

from conformance.ports.hyper_parallel.layout_oracle.catalogue import SAMPLE_FUNCTIONS
from conformance.ports.hyper_parallel.layout_oracle.examples import Op
from conformance.ports.hyper_parallel.layout_oracle.samples import SampleFunction

Function = Callable[..., Any]

_OWNERS = {"torch": torch, "Tensor": torch.Tensor, "F": torch.nn.functional, "linalg": torch.linalg}

# On the ranks only: the port's own functions, by form.
own: dict[str, tuple[Function, SampleFunction]] = {}


def torch_forms(name: str) -> dict[str, Function]:
    """An attribute, such as `Tensor.T`, runs as its getter."""
    found: dict[str, Any] = {
        f"{prefix}.{name}": getattr(owner, name, None) for prefix, owner in _OWNERS.items()
    }
    return {
        form: each if callable(each) else each.__get__
        for form, each in found.items()
        if callable(each) or hasattr(each, "__get__")
    }


def function_of(form: str) -> Function:
    if form in own:
        return own[form][0]
    prefix, _, name = form.partition(".")
    found = getattr(_OWNERS[prefix], name)
    return found if callable(found) else found.__get__


def sample_function_of(op: Op) -> SampleFunction:
    return own[op.forms[0]][1] if op.is_own else SAMPLE_FUNCTIONS[op.name]
