"""Families whose small configs are as discovery found them, kept in a file so that listing needs no torch.

`python -m conformance.families.recorded` writes the file anew. Users' snapshots depend on it.
"""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from conformance.families.subject import Family, Fields, Variant, as_fields

_FILE = Path(__file__).with_suffix(".json")


def recorded_families() -> dict[str, Family]:
    return {
        name: Family(name, as_fields(record["fields"]), tuple(map(_variant, record["variants"])))
        for name, record in json.loads(_FILE.read_bytes()).items()
    }


def _variant(record: dict[str, Any]) -> Variant:
    return replace(Variant(**record), fields=as_fields(record["fields"]))


def _as_record(variant: Variant) -> dict[str, Any]:
    return {name: value for name, value in vars(variant).items() if value} | {
        "fields": _values(variant.fields)
    }


def _values(fields: Fields) -> dict[str, Any]:
    return {key: json.loads(text) for key, text in fields}


def write(families: list[Family]) -> None:
    entries = []
    for family in families:
        variants = ",\n".join(f"   {json.dumps(_as_record(variant))}" for variant in family.variants)
        fields = json.dumps(_values(family.fields))
        entries.append(f' "{family.name}": {{\n  "fields": {fields},\n  "variants": [\n{variants}\n  ]\n }}')
    _FILE.write_text("{\n" + ",\n".join(entries) + "\n}\n")


if __name__ == "__main__":
    from conformance.families.discovery import discover_family

    write([discover_family(name) for name in recorded_families()])
