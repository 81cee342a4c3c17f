"""The text of --hp-list."""

import textwrap

import pytest

from conformance.families.catalogue import FAMILIES
from conformance.plugin.selection import checks_of
from conformance.plugin.settings import named_families


def listing(config: pytest.Config) -> str:
    lines = []
    for family in named_families(config) or FAMILIES.values():
        lines.append(family.name + "".join(f" (group {group})" for group in family.groups))
        rows = {
            "variants": [variant.name for variant in family.variants],
            "meshes": [*family.meshes, *(f"{mesh} (full)" for mesh in family.full_level_meshes)],
            "checks": checks_of(family),
        }
        for title, names in rows.items():
            lines += textwrap.wrap(
                "  ".join(names), 100, initial_indent=f"  {title:10}", subsequent_indent=" " * 12
            )
    return "\n".join(lines)
