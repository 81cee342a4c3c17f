"""Copies of a small model, of which a run needs thousands. `deepcopy` would take half of the judge's time."""

import io
import pickle
import types
from copy import deepcopy
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

# What `deepcopy` shares too.
_SHARED = (type, types.FunctionType, types.BuiltinFunctionType)


class Copier:
    """Pickles the model's structure once, with its tensors set aside."""

    def __init__(self, model: nn.Module) -> None:
        aside: dict[int, Any] = {}

        class Writer(pickle.Pickler):
            def persistent_id(self, value: Any) -> int | None:
                if not isinstance(value, (Tensor, *_SHARED)):
                    return None
                aside[id(value)] = value
                return id(value)

        # torch refuses to pickle a module with a parametrization, such as a weight norm.
        self._unpickled = model if any(map(is_parametrized, model.modules())) else None
        Writer(structure := io.BytesIO()).dump(None if self._unpickled else model)
        self._structure, self._aside = structure.getvalue(), aside

    def copy(self) -> nn.Module:
        if self._unpickled:
            return deepcopy(self._unpickled)
        own = {key: _copied(each) if isinstance(each, Tensor) else each for key, each in self._aside.items()}

        class Reader(pickle.Unpickler):
            def persistent_load(self, key: int) -> Any:
                return own[key]

        return Reader(io.BytesIO(self._structure)).load()


def _copied(tensor: Tensor) -> Tensor:
    values = tensor.detach().clone()
    copy = nn.Parameter(values, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else values
    vars(copy).update(vars(tensor))
    return copy
