"""The cases counted by family and mesh, and that matrix as the terminal shows it."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

Record = dict[str, Any]
STATUSES = ("passed", "failed", "refused", "skipped", "xfailed")
_GAP = "  "


def by_row_and_mesh(records: Sequence[Record]) -> dict[str, dict[str, list[Record]]]:
    """A row is a family, with its port where the run has several."""
    has_ports = len({record["port"] for record in records}) > 1
    rows: dict[str, dict[str, list[Record]]] = defaultdict(dict)
    for record in records:
        title = f"{record['family']} {record['port']}" if has_ports else record["family"]
        rows[title].setdefault(record["mesh"], []).append(record)
    return dict(sorted(rows.items()))


def in_order(meshes: Iterable[str]) -> list[str]:
    """Single axes first, and tp=16 after tp=2."""
    return sorted(
        set(meshes), key=lambda mesh: (mesh.count(","), re.sub(r"\d+", lambda size: size[0].zfill(3), mesh))
    )


def tally(records: Iterable[Record]) -> dict[str, int]:
    counts = Counter(record["status"] for record in records)
    return {status: counts[status] for status in STATUSES if counts[status]}


def matrix_lines(records: Sequence[Record], width: int) -> list[str]:
    """Meshes that don't fit in `width` go on in a further block."""
    if not (rows := by_row_and_mesh(records)):
        return []
    titles = _padded(["", *rows])
    blocks = [titles]
    for mesh in in_order(record["mesh"] for record in records):
        column = _padded([mesh, *(_cell(row.get(mesh, [])) for row in rows.values())])
        if blocks[-1] is not titles and len(blocks[-1][0] + _GAP + column[0]) > width:
            blocks.append(titles)
        blocks[-1] = [line + _GAP + cell for line, cell in zip(blocks[-1], column, strict=True)]
    totals = ", ".join(f"{count} {status} ({status[0].upper()})" for status, count in tally(records).items())
    return [*(line.rstrip() for block in blocks for line in block), totals]


def _cell(records: list[Record]) -> str:
    return " ".join(f"{count}{status[0].upper()}" for status, count in tally(records).items()) or "-"


def _padded(cells: list[str]) -> list[str]:
    return [cell.ljust(max(map(len, cells))) for cell in cells]
