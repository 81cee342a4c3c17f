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
                for mesh in _meshes(settings, family, variant):
                    for check in _checks(settings, family, variant, port):
                        yield Case(
                            settings.subject(family, variant),
                            port,
                            mesh,
                            check,
                            settings.timeout,
                            settings.rules,
                        )


def _meshes(settings: Settings, family: Family, variant: Variant) -> list[Mesh]:
    if settings.meshes:
        return settings.meshes
    if settings.level == "full":
        return list(map(parse_mesh, family.meshes + family.full_level_meshes))
    return list(map(parse_mesh, family.meshes if variant.about_sizes else family.meshes[:1]))


def _checks(settings: Settings, family: Family, variant: Variant, port: PortSpec) -> list[str]:
    left_out: list[str] = []
    if not settings.checks:
        left_out += ["layout"] * (port.target != LIBRARY_PORT)
        left_out += ["checkpoint"] * (port.target in (LIBRARY_PORT, TRANSFORMERS_PORT))
    if variant != family.variants[0] and not settings.variants:
        left_out += _ONCE_FOR_A_FAMILY
        left_out += _ONCE_WHEN_QUICK if settings.level == "quick" and not settings.checks else ()
    return [
        check for check in checks_of(family) if check in (settings.checks or CHECKS) and check not in left_out
    ]
