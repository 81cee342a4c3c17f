"""What makes two models with weights of the same names and shapes compute differently."""

import json
import warnings
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import nn

# These describe the files, or choose what a call returns or how it is computed. The dtypes are the weights'.
_NOT_COMPARED = frozenset(
    [
        "architectures",
        "auto_map",
        "bos_token_id",
        "dtype",
        "eos_token_id",
        "id2label",
        "initializer_range",
        "label2id",
        "output_attentions",
        "output_hidden_states",
        "output_router_logits",
        "pad_token_id",
        "problem_type",
        "return_dict",
        "transformers_version",
        "transformers_weights",
        "use_cache",
    ]
)


def settings_of(model: nn.Module) -> dict[str, str]:
    """The config's fields as JSON, with dots in the names of nested ones."""
    config: Any = getattr(model, "config", None)
    return dict(_flattened(config.to_dict())) if hasattr(config, "to_dict") else {}


def require_same_settings(saved: Mapping[str, str], own: Mapping[str, str], allow: Collection[str]) -> None:
    """A field that only one side has comes from another release of transformers."""
    for name, value in own.items():
        may_differ = not {name, *name.split(".")}.isdisjoint(allow)
        if not may_differ and json.loads(saved.get(name, value)) != json.loads(value):
            raise _difference(f"config.{name}", saved[name], value, name.rpartition(".")[2])


def require_no_rounding(
    saved: Mapping[str, torch.dtype], own: Mapping[str, torch.dtype], allow: Collection[str]
) -> None:
    """A wider dtype holds the saved values exactly, so it only gets a warning."""
    other = [name for name, dtype in own.items() if saved[name] != dtype and "dtype" not in allow]
    lossy = [name for name in other if torch.promote_types(saved[name], own[name]) != own[name]]
    for name in (lossy or other)[:1]:
        difference = _difference(
            f"the dtype of {name.removeprefix('model.')}", saved[name], own[name], "dtype"
        )
        if lossy:
            raise difference
        warnings.warn(f"the checkpoint's weights are widened: {difference}", stacklevel=1)


def _difference(what: str, saved: Any, own: Any, field: str) -> ValueError:
    return ValueError(f"{what} is {saved} there and {own} here; if you mean that, pass allow=[{field!r}]")


def _flattened(fields: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in fields.items():
        if name in _NOT_COMPARED or str(name).startswith("_"):
            continue
        if isinstance(value, Mapping):
            yield f"{prefix}{name}", json.dumps("set")  # against a None on the other side
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", json.dumps(value, default=str)
