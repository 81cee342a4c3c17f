"""What the default plan promises, read from its cells. No rank starts."""

from itertools import combinations

import pytest

from conformance.families.catalogue import FAMILIES
from conformance.plan.cells import default_cells
from conformance.plan.conditions import conditions_of, find_variant, merged, named_models, troubles, without
from conformance.plan.meshes import AXES, OPTIONS
from conformance.ports.built_in import BUILT_IN, LIBRARY_PORT

EVERY_AXIS = frozenset(AXES + OPTIONS)
each_family = pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)


def library_cells(family):
    return default_cells(family, BUILT_IN[LIBRARY_PORT].declared.axes_for(family.name))


def has_ordinary_sizes(family, cell):
    return not any(each.about_sizes or each.odd_lengths for each in conditions_of(family, cell.variant))


@each_family
@pytest.mark.parametrize("axes", [EVERY_AXIS, *(frozenset([axis]) for axis in AXES)], ids=["all", *AXES])
def test_every_condition_meets_each_axis_that_it_troubles(family, axes):
    cells = [cell for cell in default_cells(family, axes) if "backward" in cell.checks]
    assert {axis for cell in cells for axis in cell.mesh.names} >= axes - {"ep", "encoder_cp"}
    troubled = {
        (condition.name, axis, condition.name in cell.variant.conditions)
        for cell in cells
        for axis in cell.mesh.names
        for condition in family.variants[1:]
        if troubles(condition, axis, cell.mesh)
    }
    assert not {(name, axis) for name, axis, _ in troubled if (name, axis, True) not in troubled}


@each_family
def test_each_switch_is_off_in_some_cell(family):
    cells = [cell for cell in library_cells(family) if "backward" in cell.checks]
    for switch in (each for each in family.variants[1:] if not each.about_sizes):
        assert any(switch.name not in cell.variant.conditions for cell in cells), switch.name


@each_family
def test_a_mesh_on_which_a_port_may_leave_blocks_whole_also_gets_ordinary_sizes(family):
    cells = default_cells(family, EVERY_AXIS)
    for mesh in {cell.mesh for cell in cells if cell.mesh.names != ["fsdp"]}:
        assert any(has_ordinary_sizes(family, cell) for cell in cells if cell.mesh == mesh), str(mesh)


@each_family
def test_no_model_is_planned_twice_on_a_mesh(family):
    cells = default_cells(family, EVERY_AXIS)
    assert len({(cell.variant, cell.mesh) for cell in cells}) == len(cells)


@pytest.mark.parametrize("group", sorted({group for family in FAMILIES.values() for group in family.groups}))
def test_a_group_crosses_two_axes_in_at_least_two_meshes(group):
    meshes = {cell.mesh for each in FAMILIES.values() if group in each.groups for cell in library_cells(each)}
    assert len([mesh for mesh in meshes if len(mesh.axes) > 1]) >= 2


def test_all_families_together_have_every_pair_of_axes():
    meshes = {cell.mesh for family in FAMILIES.values() for cell in library_cells(family)}
    for pair in combinations((*AXES, "sp", "ep"), 2):
        assert any(set(pair) <= set(mesh.names) for mesh in meshes), pair


@each_family
def test_a_models_name_finds_it_again(family):
    models = [*family.variants, *(cell.variant for cell in default_cells(family, EVERY_AXIS))]
    for model in named_models(family).values():
        own = conditions_of(family, model)
        models += [model, merged(family, own), without(family, model, own[-2:])]
        models += [without(family, model, [each]) for each in own]
        models += [merged(family, pair) for pair in combinations(own, 2)]
    for model in models:
        assert find_variant(family, model.name) == model, model.name


@each_family
@pytest.mark.parametrize("axes", [None, frozenset(["tp"])], ids=["undeclared", "tp"])
def test_a_port_that_declares_no_other_axis_gets_only_tp(family, axes):
    assert {str(cell.mesh) for cell in default_cells(family, axes)} == {"tp=2", "tp=4"}
