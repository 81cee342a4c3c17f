"""From a port's spec to a `Port`. Runs on the ranks only, so that no port can touch the reference."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from conformance.findings import Failure, Refusal
from conformance.importing import load_object
from conformance.plan.cases import PortSpec
from conformance.ports.built_in import BUILT_IN
from conformance.ports.contract import Port, hooks_of, takes_keyword
from conformance.ports.declaration import ATTRIBUTES, Declaration


class _FunctionPort(Port):
    def __init__(self, function: Callable[..., Any]) -> None:
        vars(self)["build"] = function
        for name in ATTRIBUTES:
            setattr(self, name, getattr(function, name, getattr(Port, name)))


@dataclass(frozen=True)
class Description:
    """All that the judge knows of a port. `hooks` are the methods that it overrides."""

    declared: Declaration
    hooks: frozenset[str]
    own_checks: dict[str, str]
    needs_shared_files: bool
    bookkeeping: tuple[str, ...]


def describe_port(spec: PortSpec) -> Description:
    port = load_port(spec)
    hooks = hooks_of(port)
    try:
        declared = Declaration.of_port(port, hooks)
        builder = port.from_checkpoint if "from_checkpoint" in hooks else port.build
        if "optimizer_step" in hooks and not takes_keyword(builder, "optimizer"):
            raise ValueError(f"the port has optimizer_step, so its {builder.__name__} must take optimizer=")
    except ValueError as error:
        raise Failure("structure", spec.as_typed, (), str(error)) from None
    needs_shared_files = port.needs_shared_files or "from_checkpoint" in hooks
    return Description(declared, hooks, dict(port.own_checks), needs_shared_files, tuple(port.bookkeeping))


@functools.cache
def load_port(spec: PortSpec) -> Port:
    if built_in := BUILT_IN.get(spec.target):
        kind = load_object(built_in.target)
        return kind(spec.recipe) if built_in.takes_a_recipe else kind()
    found = load_object(spec.target)
    if isinstance(found, type) and issubclass(found, Port):
        return found()
    if isinstance(found, Port):
        return found
    if callable(found):
        return _FunctionPort(found)
    raise Failure("crash", spec.as_typed, (), f"{spec.as_typed} is neither a function nor a conformance.Port")


def call_builder(builder: Callable[..., Any], source: Any, mesh: Any, options: dict[str, Any]) -> Any:
    for name in options:
        if not takes_keyword(builder, name):
            raise Refusal(f"the port takes no {name} argument")
    try:
        return builder(source, mesh, **options)
    except NotImplementedError as error:
        raise Refusal(str(error) or "the port raised NotImplementedError") from None
