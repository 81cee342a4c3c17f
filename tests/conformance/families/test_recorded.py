import pytest

from conformance.families.discovery import discover_family
from conformance.families.recorded import recorded_families


@pytest.mark.parametrize("name", ["phi3", "gpt_oss", "qwen3_5"])
def test_the_record_is_what_discovery_finds(name):
    assert recorded_families()[name] == discover_family(name)
