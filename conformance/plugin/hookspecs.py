"""The hooks that a conftest.py or another plugin may implement."""

from collections.abc import Iterable

import pytest

from conformance.families.registry import Family


@pytest.hookspec
def pytest_hp_families(config: pytest.Config) -> Family | Iterable[Family] | None:
    """Returns families of your own, which `--hp-family` can then name."""
