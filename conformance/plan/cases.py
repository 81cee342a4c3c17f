"""What one test judges. Plain data that crosses from pytest to the judge and the ranks."""

from dataclasses import dataclass, field, replace

from conformance.families.subject import Subject, Variant
from conformance.plan.limits import Limits
from conformance.plan.meshes import Mesh
from conformance.ports.built_in import LIBRARY_PORT
from conformance.ports.contract import OptimizerSettings
from conformance.ports.declaration import Declaration
from conformance.text import encodable


@dataclass(frozen=True)
class PortSpec:
    """`target` is `as_typed` with any file's path made absolute. `spellings` name the same port."""

    as_typed: str
    target: str
    recipe: str | None = None
    spellings: tuple[str, ...] = field(default=(), compare=False)
    declared: Declaration = field(default=Declaration(), compare=False)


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
    # The cell's `backward` check runs too, and compares the logits in training mode.
    beside_backward: bool = field(default=False, compare=False)
    # Another cell runs the port's own step, own loop and further modes, which this model would not change.
    is_brief: bool = False
    # All ranks start from one seed. Otherwise each has its own, as under torchrun.
    shares_a_seed: bool = False
    # What a port that takes its own optimizer steps is built with.
    optimizer: OptimizerSettings = field(default_factory=OptimizerSettings)

    def with_variant(self, variant: Variant) -> "Case":
        """A text model gets its tower wherever one is needed."""
        if self.subject.family.tower and (self.check == "encoder" or "encoder_cp" in dict(self.mesh.options)):
            variant = replace(variant, sees_images=True)
        return replace(
            self, subject=replace(self.subject, variant=variant), beside_backward=False, is_brief=False
        )

    @property
    def coordinates(self) -> list[str]:
        named_port = [] if self.port.as_typed == LIBRARY_PORT else [encodable(self.port.as_typed)]
        return [self.subject.family.name, self.subject.variant.name, str(self.mesh), self.check, *named_port]

    @property
    def id(self) -> str:
        return "-".join(self.coordinates)
