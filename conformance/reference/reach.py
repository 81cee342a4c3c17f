"""The weights that no batch reaches. A port could hold anything there, and every output would agree."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from conformance.families.batches import batch_names
from conformance.families.subject import Subject
from conformance.reference.expectations import exact_reference, remembered
from conformance.worker.rows import Rows
from conformance.worker.tensors import tensors_in


def unreached_weights(subject: Subject) -> tuple[str, ...]:
    """Where that goes for all weights of a module, it is `module.*`."""
    return remembered(subject, "unreached", lambda: _find(subject))


@torch.no_grad()
def _find(subject: Subject) -> tuple[str, ...]:
    model, rows = exact_reference(subject).train(), Rows(subject, 0, 1)
    watch = _Watch(model)
    for name in reversed(batch_names(subject)):  # the last has the images
        if watch.unreached:
            inputs = rows.batch(name, model).inputs
            with watch:
                model(**inputs)
    names = list(watch.unreached.values())
    reached = [name for name, _ in model.named_parameters() if name not in names]
    return tuple(dict.fromkeys(_widest_pattern(name, reached) for name in names))


def _widest_pattern(name: str, reached: list[str]) -> str:
    parts = name.split(".")
    modules = (".".join(parts[:length]) for length in range(1, len(parts)))
    return next(
        (f"{each}.*" for each in modules if not any(own.startswith(f"{each}.") for own in reached)), name
    )


class _Watch(TorchFunctionMode):
    """A weight is reached once an op has made a tensor from it. Asking for its dtype doesn't count."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.unreached = {id(parameter): name for name, parameter in model.named_parameters()}

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if tensors_in(result):
            for tensor in tensors_in((args, kwargs)).values():
                self.unreached.pop(id(tensor), None)
        return result
