"""Counts a reference's weights, and gives up early on one that would take minutes only to be built."""

import contextlib
import functools
import json
import weakref
from collections.abc import Iterator
from typing import Any

import transformers
from torch import nn

from conformance.families.memory import machine_memory, way_to_shrink
from conformance.families.reference import count_weights
from conformance.families.subject import LAYER_COUNT, Subject
from conformance.findings import Refusal

_WAY_OUT = "--hp-max-modules raises the limit"


def weights_within(subject: Subject, max_modules: int) -> int:
    found = _weights_or_refusal(subject, max_modules)
    if isinstance(found, str):
        raise Refusal(found + way_to_shrink(subject))
    return found


@functools.lru_cache(maxsize=8)
def _weights_or_refusal(subject: Subject, max_modules: int) -> int | str:
    """A refusal is cached too, for the variant's other cases."""
    # A config lists its layers' types, so even that must not be built.
    for key, value in flattened(_fields(subject)):
        if LAYER_COUNT.search(key) and isinstance(value, int) and value > max_modules:
            return f"with {key}={value} the model has more than {max_modules:,} modules; {_WAY_OUT}"
    try:
        with watching_growth(max_modules, _WAY_OUT):
            return count_weights(subject)
    except Refusal as refusal:
        return str(refusal)


def _fields(subject: Subject) -> dict[str, Any]:
    stored = (
        transformers.PreTrainedConfig.get_config_dict(subject.checkpoint)[0] if subject.checkpoint else {}
    )
    given = {key: json.loads(text) for key, text in subject.variant.fields + subject.overrides}
    return dict(flattened(stored)) | given


def flattened(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


@contextlib.contextmanager
def watching_growth(max_modules: int, way_out: str) -> Iterator[None]:
    modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
    counted: set[int] = set()
    allocated, room = 0, machine_memory() // 2

    def on_module(owner: nn.Module, name: str, module: nn.Module | None) -> None:
        if module is not None:
            modules[id(module)] = module
        if len(modules) > max_modules:
            raise Refusal(f"the model has more than {max_modules:,} modules; {way_out}")

    def on_parameter(owner: nn.Module, name: str, weight: nn.Parameter) -> None:
        """A user's builder runs on the CPU. A layer registers its weight before it fills the memory."""
        nonlocal allocated
        if not weight.is_meta and not nn.parameter.is_lazy(weight) and id(weight) not in counted:
            counted.add(id(weight))
            allocated += weight.nbytes
        if allocated > room:
            raise Refusal(f"the weights alone take more than {room / 2**30:,.1f} GiB, half of this machine's")

    with (
        nn.modules.module.register_module_module_registration_hook(on_module),
        nn.modules.module.register_module_parameter_registration_hook(on_parameter),
    ):
        yield
