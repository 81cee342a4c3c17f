"""From a port's spec to a `Port`. Runs on the ranks only, so that no port can touch the reference."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from conformance.findings import Failure, Refusal
from conformance.importing import load_object
from conformance.plan.cases import GENERATED_PORT, LIBRARY_PORT, TRANSFORMERS_PORT, PortSpec
from conformance.ports.contract import Port
from conformance.ports.hyper_parallel.port import LibraryPort

_GENERATED = "conformance.ports.hyper_parallel.generated:GeneratedPort"
_TRANSFORMERS = "conformance.ports.transformers.port:TransformersPort"


class _FunctionPort(Port):
    def __init__(self, function: Callable[..., Any]) -> None:
        vars(self)["build"] = function


@functools.cache
def load_port(spec: PortSpec) -> Port:
    if spec.target == LIBRARY_PORT:
        return LibraryPort(spec.recipe)
    if spec.target == GENERATED_PORT:
        return load_object(_GENERATED)(spec.recipe)
    found = load_object(_TRANSFORMERS if spec.target == TRANSFORMERS_PORT else spec.target)
    if isinstance(found, type) and issubclass(found, Port):
        return found()
    if isinstance(found, Port):
        return found
    if callable(found):
        return _FunctionPort(found)
    raise Failure("crash", spec.as_typed, (), f"{spec.as_typed} is neither a function nor a conformance.Port")


def call_builder(builder: Callable[..., Any], source: Any, mesh: Any, options: dict[str, int]) -> Any:
    for name, value in options.items():
        try:
            inspect.signature(builder).bind_partial(**{name: value})
        except TypeError:
            raise Refusal(f"the port takes no {name} argument") from None
    try:
        return builder(source, mesh, **options)
    except NotImplementedError as error:
        raise Refusal(str(error) or "the port raised NotImplementedError") from None
