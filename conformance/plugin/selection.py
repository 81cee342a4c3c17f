"""The cases that the settings ask for, in an order that reuses each reference."""

from collections.abc import Iterator

import pytest

from conformance.cases import CHECKS, LIBRARY_PORT, TRANSFORMERS_PORT, Case, PortSpec
from conformance.families.subject import EVERY_RULE, Family, Variant
from conformance.meshes import Mesh, parse_mesh
from conformance.plugin.settings import Settings

# No variant changes the layout rules or the tower, so unless variants are named these run on one.
_ONCE_FOR_A_FAMILY = ("layout", "encoder")
# These run on one variant at the quick level, unless they are named.
_ONCE_WHEN_QUICK = ("sampling", "checkpoint")


def select_cases(settings: Settings) -> list[Case]:
    cases = list(_cases(settings))
    if not cases:
        raise pytest.UsageError(
            "no case is left: these checks apply to none of these families; see --hp-list"
        )
    return cases


def checks_of(family: Family) -> list[str]:
    if family == EVERY_RULE:
        return ["layout"]
    absent = ["encoder"] * (not family.sees_images) + ["generation", "sampling"] * bool(family.batch_builder)
    return [check for check in CHECKS if check not in absent]


def _cases(settings: Settings) -> Iterator[Case]:
    for family in settings.families:
        for variant in family.variants:
            if settings.variants and variant.name not in settings.variants:
                continue
            for port in settings.ports:
                for mesh, is_for_an_axis in _meshes(settings, family, variant, port).items():
                    for check in _checks(settings, family, variant, port, is_for_an_axis):
                        yield Case(
                            settings.subject(family, variant),
                            port,
                            mesh,
                            check,
                            settings.timeout,
                            settings.rules,
                        )


def _meshes(settings: Settings, family: Family, variant: Variant, port: PortSpec) -> dict[Mesh, bool]:
    """Each mesh, and whether it is one of those that only the library gets."""
    if settings.level == "full":
        usual, further = family.meshes + family.full_level_meshes, family.axis_meshes
    else:
        usual = family.meshes if variant.about_sizes else family.meshes[:1]
        further = tuple(mesh for mesh, name in family.axis_cases if name == variant.name)
    meshes = dict.fromkeys(settings.meshes or map(parse_mesh, usual), False)
    if port.target == LIBRARY_PORT and not settings.meshes:
        meshes |= dict.fromkeys(map(parse_mesh, further), True)
    if variant.only_under_pp and not settings.variants:
        return {mesh: meshes[mesh] for mesh in meshes if mesh.size("pp") > 1}
    return meshes


def _checks(
    settings: Settings, family: Family, variant: Variant, port: PortSpec, is_for_an_axis: bool
) -> list[str]:
    left_out = ["layout"] * is_for_an_axis
    if not settings.checks:
        left_out += ["layout"] * (port.target != LIBRARY_PORT)
        left_out += ["checkpoint"] * (port.target == TRANSFORMERS_PORT)
    if variant != family.variants[0] and not settings.variants:
        left_out += _ONCE_FOR_A_FAMILY
        is_brief = settings.level == "quick" and not settings.checks and not is_for_an_axis
        left_out += _ONCE_WHEN_QUICK if is_brief else ()
    return [
        check for check in checks_of(family) if check in (settings.checks or CHECKS) and check not in left_out
    ]
