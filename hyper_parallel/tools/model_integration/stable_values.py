"""Python values as JSON and text that are the same in every run: no addresses, no hash order."""

import dataclasses
import inspect
import math
import os
from collections.abc import Callable, Mapping
from enum import Enum
from typing import Any

import torch


def qualified_name(named: Any) -> str:
    return f"{named.__module__}.{named.__qualname__}"


def as_json(value: Any) -> Any:
    """A copy that survives a JSON round trip. An object with no such form is named by its class."""
    if isinstance(value, Enum):
        return as_json(value.value)
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    if isinstance(value, Mapping):
        return {str(as_json(key)): as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(as_json, value), key=repr)
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, torch.dtype | torch.device):
        return str(value)
    if inspect.isclass(value) or inspect.isfunction(value) or inspect.isbuiltin(value):
        return f"{value.__module__}.{value.__name__}"
    if (fields := fields_of(value)) is not None:
        return as_json(fields)
    if hasattr(value, "tolist") and not getattr(value, "is_meta", False):
        return as_json(value.tolist())
    return f"<{qualified_name(type(value))}>"


def fields_of(record: Any) -> Mapping[str, Any] | None:
    """The fields of a config object or a dataclass; None for anything else."""
    if callable(getattr(record, "to_dict", None)):
        return record.to_dict()
    if dataclasses.is_dataclass(record):
        return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}
    return None


def signature_text(function: Callable[..., Any]) -> str | None:
    """Names, kinds and defaults. Annotations are left out: how a union prints depends on import order."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # compiled code may have no signature
        return None
    bare = [
        parameter.replace(
            annotation=parameter.empty,
            default=parameter.empty if parameter.default is parameter.empty else as_json(parameter.default),
        )
        for parameter in parameters
    ]
    return str(inspect.Signature(bare))
