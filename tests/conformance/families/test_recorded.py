import pytest

from conformance.families import recorded
from conformance.families.discovery import discover_family
from conformance.families.recorded import recorded_families


@pytest.mark.parametrize("name", ["phi3", "gpt_oss", "qwen3_5"])
def test_the_record_is_what_discovery_finds(name):
    assert recorded_families()[name] == discover_family(name)


def test_writing_the_record_anew_changes_no_byte(tmp_path, monkeypatch):
    families, stored = list(recorded_families().values()), recorded._FILE.read_bytes()
    monkeypatch.setattr(recorded, "_FILE", tmp_path / "recorded.json")
    recorded.write(families)
    assert (tmp_path / "recorded.json").read_bytes() == stored
