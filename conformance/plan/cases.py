"""What one test judges. Plain data that crosses from pytest to the judge and the ranks."""

from dataclasses import dataclass, field

from conformance.families.subject import Subject
from conformance.plan.limits import Limits
from conformance.plan.meshes import Mesh
from conformance.text import encodable

CHECKS = (
    "inventory",
    "forward",
    "backward",
    "step",
    "checkpoint",
    "generation",
    "sampling",
    "layout",
    "encoder",
)
LIBRARY_PORT = "hyper_parallel"
TRANSFORMERS_PORT = "transformers"
GENERATED_PORT = "generated"


@dataclass(frozen=True)
class PortSpec:
    """`target` is `as_typed` with any file's path made absolute. `spellings` name the same port."""

    as_typed: str
    target: str
    recipe: str | None = None
    spellings: tuple[str, ...] = field(default=(), compare=False)


@dataclass(frozen=True)
class Case:
    subject: Subject
    port: PortSpec
    mesh: Mesh
    check: str
    timeout: float
    # Whose layout rules the layout check judges.
    rules: str = LIBRARY_PORT
    limits: Limits = field(default_factory=Limits)

    @property
    def coordinates(self) -> list[str]:
        named_port = [] if self.port.as_typed == LIBRARY_PORT else [encodable(self.port.as_typed)]
        return [self.subject.family.name, self.subject.variant.name, str(self.mesh), self.check, *named_port]

    @property
    def id(self) -> str:
        return "-".join(self.coordinates)
