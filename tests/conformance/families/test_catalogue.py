import pytest

from conformance.families.catalogue import FAMILIES
from conformance.families.discovery import discover_family
from conformance.families.recorded import recorded_families


@pytest.mark.parametrize(
    "family",
    [
        family
        for family in FAMILIES.values()
        if not family.sees_images and family.name not in recorded_families()
    ],
    ids=lambda family: family.name,
)
def test_a_built_in_family_has_every_switch_that_discovery_finds(family):
    def switches(variants):
        return {name for variant in variants if not variant.about_sizes for name in variant.name.split("+")}

    assert switches(discover_family(family.name, family.fields).variants) <= switches(family.variants)
