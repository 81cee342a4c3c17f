"""The cases that the settings ask for, in an order that reuses each reference."""

from collections.abc import Iterator
from dataclasses import replace

import pytest

from conformance.families.subject import EVERY_RULE, Family, Variant
from conformance.plan.cases import CHECKS, GENERATED_PORT, LIBRARY_PORT, TRANSFORMERS_PORT, Case, PortSpec
from conformance.plan.meshes import Mesh, parse_mesh
from conformance.plugin.settings.reading import Settings

_OUR_PORTS = (LIBRARY_PORT, GENERATED_PORT)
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
    absent = ["encoder"] * (not family.sees_images and not family.tower)
    absent += ["generation", "sampling"] * bool(family.batch_builder)
    return [check for check in CHECKS if check not in absent]


def _cases(settings: Settings) -> Iterator[Case]:
    for family in settings.families:
        for variant in family.variants:
            if settings.variants and variant.name not in settings.variants:
                continue
            for port in settings.ports:
                for mesh in _meshes(settings, family, variant, port):
                    for check in _checks(settings, family, variant, port, mesh):
                        # A text model gets its tower wherever one is needed.
                        needs_tower = family.tower and (
                            check == "encoder" or "encoder_cp" in dict(mesh.options)
                        )
                        subject = settings.subject(
                            family, replace(variant, sees_images=True) if needs_tower else variant
                        )
                        yield Case(
                            subject, port, mesh, check, settings.timeout, settings.rules, settings.limits
                        )


def _meshes(settings: Settings, family: Family, variant: Variant, port: PortSpec) -> list[Mesh]:
    if settings.level == "full":
        usual, further = family.meshes + family.full_level_meshes, family.axis_meshes
    else:
        usual = family.meshes if variant.about_sizes else family.meshes[:1]
        further = tuple(mesh for mesh, name in family.axis_cases if name == variant.name)
    meshes = settings.meshes or list(map(parse_mesh, usual + further * (port.target in _OUR_PORTS)))
    is_for_pp = variant.only_under_pp and not settings.variants
    return [mesh for mesh in meshes if mesh.size("pp") > 1 or not is_for_pp]


def _checks(settings: Settings, family: Family, variant: Variant, port: PortSpec, mesh: Mesh) -> list[str]:
    is_for_an_axis = not settings.meshes and mesh in map(parse_mesh, family.axis_meshes)
    left_out = ["layout"] * is_for_an_axis
    if not settings.checks:
        left_out += ["layout"] * (port.target not in _OUR_PORTS)
        left_out += ["checkpoint"] * (port.target == TRANSFORMERS_PORT)
    if variant != family.variants[0] and not settings.variants:
        # No variant changes the layout rules, and few the tower.
        left_out += ["layout"] + ["encoder"] * (not variant.sees_images)
        is_brief = settings.level == "quick" and not settings.checks and not is_for_an_axis
        left_out += _ONCE_WHEN_QUICK if is_brief else ()
    return [
        check for check in checks_of(family) if check in (settings.checks or CHECKS) and check not in left_out
    ]
