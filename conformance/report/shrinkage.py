"""Says what --hp-shrink did: as a field of report.json, and as lines of text."""

import itertools
import json
from typing import Any

from conformance.families.subject import Family
from conformance.text import encodable

_LONGEST_VALUE = 60


def shrinkage_record(families: list[Family], source: str | None) -> dict[str, Any] | None:
    if source is None or not (shrinkage := families[0].shrinkage):
        return None
    return {
        "source": encodable(source),
        "family": families[0].name,
        "custom_code": families[0].code and families[0].code.model_class,
        "weights": {"from": shrinkage.weights_before, "to": shrinkage.weights_after},
        "fields": [
            {"name": name, "from": json.loads(before), "to": json.loads(after)}
            for name, before, after in shrinkage.changes
        ],
        "notes": list(map(encodable, shrinkage.notes)),
        "config": json.loads(shrinkage.config),
    }


def headline(record: dict[str, Any]) -> str:
    kind = ", ".join(filter(None, (record["family"], record["custom_code"])))
    return (
        f"{record['source']} ({kind}): {record['weights']['from']:,} -> {record['weights']['to']:,} weights"
    )


def shrinkage_lines(record: dict[str, Any] | None) -> list[str]:
    if record is None:
        return []
    fields = [f"{each['name']}: {shown(each['from'])} -> {shown(each['to'])}" for each in record["fields"]]
    return [f"shrunk {headline(record)}", *(f"  {line}" for line in (*fields, *record["notes"]))]


def shown(value: Any) -> str:
    """A list with an entry for each layer or frequency would fill the screen."""
    if not isinstance(value, list) or len(json.dumps(value)) <= _LONGEST_VALUE:
        return json.dumps(value)
    runs = [(entry, len(list(run))) for entry, run in itertools.groupby(map(json.dumps, value))]
    parts = [entry if count == 1 else f"{count} x {entry}" for entry, count in runs]
    if len(parts) <= 2 or len(", ".join(parts)) <= _LONGEST_VALUE:
        return f"[{', '.join(parts)}]"
    return f"[{', '.join(parts[:2])}, ... {len(value)} in all]"
