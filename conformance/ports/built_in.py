"""The ports that have a name, and what they declare. Free of torch, so that collecting them imports none."""

from dataclasses import dataclass

from conformance.checks import CHECKS
from conformance.ports.declaration import Declaration
from conformance.ports.hyper_parallel.axes import AXES_BY_FAMILY

LIBRARY_PORT, GENERATED_PORT, TRANSFORMERS_PORT = "hyper_parallel", "generated", "transformers"


@dataclass(frozen=True)
class BuiltIn:
    target: str
    declared: Declaration
    takes_a_recipe: bool = False


_LIBRARY = Declaration.of(AXES_BY_FAMILY, CHECKS)
BUILT_IN = {
    LIBRARY_PORT: BuiltIn("conformance.ports.hyper_parallel.port:LibraryPort", _LIBRARY, True),
    GENERATED_PORT: BuiltIn("conformance.ports.hyper_parallel.generated:GeneratedPort", _LIBRARY, True),
    TRANSFORMERS_PORT: BuiltIn(
        "conformance.ports.transformers.port:TransformersPort",
        Declaration.of(checks=set(CHECKS) - {"checkpoint", "layout"}),
    ),
}
