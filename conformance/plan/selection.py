"""The cases that a run asks for, in an order that reuses each reference."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from conformance.checks import CHECKS
from conformance.families.subject import EVERY_RULE, Family, Fields, Subject, Variant
from conformance.plan import default_meshes
from conformance.plan.cases import Case, PortSpec
from conformance.plan.cells import Cell, cells_on, default_cells, meshes_for
from conformance.plan.conditions import conditions_of, declined_in, find_variant, merged, named_models
from conformance.plan.limits import Limits
from conformance.plan.meshes import Mesh


@dataclass(frozen=True)
class Selection:
    """Empty `meshes`, `checks` and `variants` leave the choice to the family and the port."""

    families: list[Family]
    ports: list[PortSpec]
    meshes: list[Mesh]
    checks: list[str]
    variants: list[str]
    overrides: Fields
    checkpoint: str | None
    level: str
    dtype: str
    seed: int
    timeout: float
    limits: Limits
    rules: str

    def subject(self, family: Family, variant: Variant) -> Subject:
        return Subject(family, variant, self.overrides, self.checkpoint, self.dtype, self.seed)

    def case(self, family: Family, variant: Variant, port: PortSpec, mesh: Mesh, check: str) -> Case:
        declined = declined_in(family, variant, mesh, port.declared.declines)
        # A single condition that the user names stays, and is refused. A merged model keeps its short name.
        if declined and (variant.merges or not self.variants):
            rest = (each for each in conditions_of(family, variant) if each not in declined)
            variant = merged(family, rest, variant.name if variant.name in named_models(family) else None)
        case = Case(self.subject(family, variant), port, mesh, check, self.timeout, self.rules, self.limits)
        return case.with_variant(variant)


def select_cases(selection: Selection) -> list[Case]:
    cases: list[Case] = []
    for family in selection.families:
        by_id: dict[tuple[PortSpec, str], Case] = {}
        for case in (case for port in selection.ports for case in _cases(selection, family, port)):
            # Without the conditions that a port declines, two cells may have one model.
            if (key := (case.port, case.id)) not in by_id or (by_id[key].is_brief and not case.is_brief):
                by_id[key] = case
        own = list(by_id.values())
        places = {
            name: at for at, name in enumerate(dict.fromkeys(case.subject.variant.name for case in own))
        }
        cases += sorted(own, key=lambda case: places[case.subject.variant.name])
    return cases


def checks_of(family: Family) -> list[str]:
    absent = set(CHECKS) - {"layout"} if family == EVERY_RULE else set()
    if not (family.sees_images or family.tower or family.images):
        absent.add("encoder")
    if not family.has_prompts:
        absent |= {"generation", "sampling"}
    return [check for check in CHECKS if check not in absent]


def _cases(selection: Selection, family: Family, port: PortSpec) -> Iterator[Case]:
    axes = port.declared.axes_for(family.name)
    usual = selection.meshes or default_meshes.usual_meshes(family, axes)
    for cell in _cells(selection, family, axes):
        wanted = set(selection.checks or port.declared.usual_checks.intersection(cell.checks))
        if cell.mesh not in usual:
            wanted.discard("layout")
        if cell.variant != family.variants[0] and not selection.variants:
            wanted.discard("layout")  # no variant changes the layout rules, and few the tower
            if not cell.variant.sees_images:
                wanted.discard("encoder")
        for check in (check for check in checks_of(family) if check in wanted):
            case = selection.case(family, cell.variant, port, cell.mesh, check)
            yield replace(
                case,
                beside_backward=bool(case.subject.variant.merges) and "backward" in wanted,
                is_brief=cell.is_brief,
            )


def _cells(selection: Selection, family: Family, axes: default_meshes.Axes) -> Collection[Cell]:
    named = list(dict.fromkeys(filter(None, (find_variant(family, name) for name in selection.variants))))
    if selection.level == "full" or family == EVERY_RULE:
        at_full = selection.level == "full"
        meshes = selection.meshes or (default_meshes.full_meshes if at_full else default_meshes.own_meshes)(
            family, axes
        )
        return [
            Cell(variant, mesh, CHECKS)
            for variant in (named if selection.variants else family.variants)
            for mesh in meshes
            if selection.variants or mesh.size("pp") > 1 or not variant.only_under_pp
        ]
    if selection.variants:
        return [
            Cell(variant, mesh, CHECKS)
            for variant in named
            for mesh in selection.meshes or meshes_for(family, variant, axes)
        ]
    if selection.meshes:
        return [cell for mesh in selection.meshes for cell in cells_on(family, mesh)]
    if selection.checkpoint:  # real weights are slow, so the further axes get one check
        own, base = default_meshes.own_meshes(family, axes), family.variants[0]
        meshes = own + default_meshes.single_axis_meshes(family, axes)
        return [Cell(base, mesh, CHECKS if mesh in (own or meshes[:1]) else ("forward",)) for mesh in meshes]
    return default_cells(family, axes)
