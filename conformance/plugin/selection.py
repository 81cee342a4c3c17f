"""The cases that the settings ask for, in an order that reuses each reference."""

from collections.abc import Iterator

import pytest

from conformance.cases import CHECKS, LIBRARY_PORT, Case, PortSpec
from conformance.families.subject import BASE, EVERY_RULE, Family, Subject, Variant
from conformance.meshes import Mesh, parse_mesh
from conformance.plugin.settings import Settings

# No variant changes the layout rules or the tower, so unless variants are named these run on one.
_ONCE_FOR_A_FAMILY = ("layout", "encoder")


def select_cases(settings: Settings) -> list[Case]:
    cases = list(_cases(settings))
    if not cases:
        raise pytest.UsageError(
            "no case is left: none of these families has a vision tower for the encoder check"
        )
    return cases


def checks_of(family: Family) -> list[str]:
    if family == EVERY_RULE:
        return ["layout"]
    return [check for check in CHECKS if check != "encoder" or family.sees_images]


def _cases(settings: Settings) -> Iterator[Case]:
    for family in settings.families:
        variants = [
            variant
            for variant in family.variants
            if not settings.variants or variant.name in settings.variants
        ]
        for variant in variants:
            subject = Subject(
                family, variant, settings.overrides, settings.checkpoint, settings.dtype, settings.seed
            )
            for port in settings.ports:
                for mesh in _meshes(settings, family, variant):
                    for check in _checks(settings, family, port):
                        if check not in _ONCE_FOR_A_FAMILY or variant == BASE or settings.variants:
                            yield Case(subject, port, mesh, check, settings.timeout, settings.rules)


def _meshes(settings: Settings, family: Family, variant: Variant) -> list[Mesh]:
    if settings.meshes:
        return settings.meshes
    if settings.level == "full":
        return list(map(parse_mesh, family.meshes + family.full_level_meshes))
    return list(map(parse_mesh, family.meshes if variant.about_sizes else family.meshes[:1]))


def _checks(settings: Settings, family: Family, port: PortSpec) -> list[str]:
    asked = settings.checks or [check for check in CHECKS if check != "layout" or port.target == LIBRARY_PORT]
    return [check for check in checks_of(family) if check in asked]
