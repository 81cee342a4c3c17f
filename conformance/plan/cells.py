"""The quick level: the fewest cells in which every condition meets each axis that it can trouble."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from conformance.checks import CHECKS
from conformance.families.subject import Family, Variant
from conformance.plan.conditions import (
    SIZES,
    SWITCHES,
    conditions_of,
    named_models,
    shape_conditions,
    troubles,
    usage_models,
)
from conformance.plan.default_meshes import UNEVEN_CP, Axes, crossed_meshes, own_meshes, single_axis_meshes
from conformance.plan.meshes import Mesh

_EVERYDAY = ("inventory", "forward", "backward", "generation", "step")
# These compare the weights, the logits with and without gradients, the loss, the gradients and the cache.
_BRIEF = ("inventory", "backward", "generation")


@dataclass(frozen=True)
class Cell:
    """One model on one mesh. It runs `checks`, unless the user names others. See `Case.is_brief`."""

    variant: Variant
    mesh: Mesh
    checks: Collection[str]
    is_brief: bool = False


def cells_on(family: Family, mesh: Mesh) -> list[Cell]:
    """All conditions, on one mesh. `base` has every switch off."""
    base, *conditions = family.variants
    if family.reference_builder:
        return [Cell(base, mesh, CHECKS), *(Cell(each, mesh, _EVERYDAY) for each in conditions)]
    wanted = {
        each for each in shape_conditions(family) if troubles(each, "tp", mesh) or _troubles_any(each, mesh)
    }
    switches = [model for name, model in named_models(family).items() if name.startswith(SWITCHES)]
    rest = wanted.difference(*(conditions_of(family, model) for model in switches))
    cells = [Cell(base, mesh, CHECKS), *(Cell(model, mesh, _EVERYDAY) for model in switches)]
    for number, model in enumerate(_cover(family, rest, mesh)):
        cells.append(Cell(model, mesh, (*(_BRIEF if number else _EVERYDAY), "encoder"), is_brief=number > 0))
    for number, model in enumerate(usage_models(family)):
        checks = ("backward",) if number else ("backward", "generation", "step")
        cells.append(Cell(model, mesh, checks, is_brief=number > 0))
    return cells


def default_cells(family: Family, axes: Axes) -> list[Cell]:
    base, own = family.variants[0], own_meshes(family, axes)
    further = single_axis_meshes(family, axes)
    if family.reference_builder or len(family.variants) == 1:
        return [
            cell
            for mesh in (*own, *further, *crossed_meshes(family, axes))
            for cell in cells_on(family, mesh)
        ]
    meshes = own + further
    cells = cells_on(family, meshes[0]) if meshes else []
    for mesh in meshes[1:]:
        if family.shrinkage:
            cells += _of_a_shrunk_model(family, mesh, cells)
            continue
        cells += _on_a_further_mesh(family, mesh, cells)
        # Without a tie, a window or odd lengths, these axes may take another path.
        if cells[-1].mesh != mesh or (mesh.size("pp", "dp", "cp") > 1 and str(mesh) != UNEVEN_CP):
            cells.append(Cell(base, mesh, ("backward",), is_brief=True))
        if mesh.options or mesh.names == ["tp"]:
            cells += _with_ordinary_sizes(family, mesh, cells)
        if mesh.names != ["tp"] and str(mesh) != UNEVEN_CP:
            cells += _with_usage_conditions(family, mesh)
    for mesh in crossed_meshes(family, axes):
        cells.append(Cell(named_models(family).get(f"{SIZES}1", base), mesh, ("backward", "step", "dropout")))
        cells += _with_ordinary_sizes(family, mesh, cells)
    return cells


def meshes_for(family: Family, variant: Variant, axes: Axes) -> list[Mesh]:
    """For a variant that the user names: the default meshes that it can trouble."""
    own, further = own_meshes(family, axes), single_axis_meshes(family, axes)
    if not (conditions := conditions_of(family, variant)):
        return own + further
    troubled = [mesh for mesh in further if any(_troubles_any(each, mesh, skip="tp") for each in conditions)]
    return (own if variant.about_sizes else own[:1]) + troubled or further


def _on_a_further_mesh(family: Family, mesh: Mesh, earlier: Sequence[Cell]) -> Iterator[Cell]:
    if str(mesh) == UNEVEN_CP:
        yield Cell(named_models(family).get(SWITCHES, family.variants[0]), mesh, _BRIEF, is_brief=True)
        return
    met = {
        (condition, axis)
        for cell in earlier
        for condition in conditions_of(family, cell.variant)
        for axis in cell.mesh.names
        if troubles(condition, axis, cell.mesh)
    }
    wanted = {
        condition
        for condition in shape_conditions(family)
        for axis in mesh.names
        if troubles(condition, axis, mesh) and (condition, axis) not in met
    }
    checks = _checks_on_a_further_axis(mesh, earlier)
    for number, model in enumerate(_cover(family, wanted, mesh)):
        if mesh.names == ["tp"]:  # some ranks share a head there, which a norm may count twice
            yield Cell(model, mesh, (*_BRIEF, "step"), is_brief=True)
        else:
            yield Cell(model, mesh, _BRIEF if number else checks, is_brief=number > 0)


def _of_a_shrunk_model(family: Family, mesh: Mesh, earlier: Sequence[Cell]) -> list[Cell]:
    """`base` is the user's model, so it runs what the first merged model would."""
    base = family.variants[0]
    if mesh.names == ["tp"]:
        return [Cell(base, mesh, (*_BRIEF, "step"), is_brief=True)]
    if str(mesh) == UNEVEN_CP:
        return [Cell(base, mesh, _BRIEF, is_brief=True)]
    troubling = [each for each in shape_conditions(family) if _troubles_any(each, mesh, skip="tp")]
    return [
        Cell(base, mesh, _checks_on_a_further_axis(mesh, earlier)),
        *(Cell(each, mesh, ("backward",), is_brief=True) for each in troubling),
        *_with_usage_conditions(family, mesh),
    ]


def _checks_on_a_further_axis(mesh: Mesh, earlier: Sequence[Cell]) -> list[str]:
    checks = [*_EVERYDAY, "dropout"]
    if mesh.names != ["dp"]:  # which runs each module as it is
        checks.append("precision")
    if mesh.data_shards == 1 or all(cell.mesh.data_shards == 1 for cell in earlier):
        checks.append("encoder")
    if mesh.size("pp", "cp") > 1:  # other ranks than those of tp must sample alike
        checks.append("sampling")
    if mesh.size("pp", "fsdp") > 1:  # the weights are split in another way
        checks.append("checkpoint")
    return checks


def _with_ordinary_sizes(family: Family, mesh: Mesh, earlier: Sequence[Cell]) -> list[Cell]:
    """A port may leave whole what it can't divide, and then awkward sizes never reach its split."""
    base = family.variants[0]
    ordinary = named_models(family).get(SWITCHES, base)
    if any(cell.mesh == mesh and cell.variant in (base, ordinary) for cell in earlier):
        return []
    return [Cell(ordinary, mesh, ("backward",), is_brief=True)]


def _with_usage_conditions(family: Family, mesh: Mesh) -> list[Cell]:
    """A pipeline's own step must cope with a stage's frozen weights. Only ep meets every kind of experts."""
    models = usage_models(family)[: 2 if "ep" in mesh.names else 1]
    return [Cell(model, mesh, ("backward",), is_brief=mesh.size("pp") == 1) for model in models]


def _cover(family: Family, conditions: Collection[Variant], mesh: Mesh) -> Iterator[Variant]:
    """Each time, the model with the most conditions that are still missing."""
    missing = {each.name for each in conditions}
    # Among equals the first wins, so that meshes share a model, and its reference's results.
    by_name = sorted(named_models(family).values(), key=lambda model: not model.name.startswith(SIZES))
    models = [
        each for each in (*by_name, *family.variants[1:]) if mesh.size("pp") > 1 or not each.only_under_pp
    ]
    while missing:
        best = max(models, key=lambda model: len(missing.intersection(model.conditions)))
        missing.difference_update(best.conditions)
        yield best


def _troubles_any(condition: Variant, mesh: Mesh, skip: str = "") -> bool:
    return any(troubles(condition, axis, mesh) for axis in mesh.names if axis != skip)
