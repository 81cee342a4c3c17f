"""Each weight as a box on each rank, filled where the rank holds it."""

import re
from dataclasses import dataclass
from typing import Any
from xml.etree.ElementTree import Element

from conformance.report.markup import table, tag

_PART = re.compile(r"(?P<count>\d+ in )?\[(?P<box>.*)\] on ranks? (?P<ranks>.+)")


@dataclass(frozen=True)
class _Part:
    """`spans` has only the dimensions that are cut."""

    text: str
    spans: dict[int, tuple[int, int]]
    ranks: list[int]
    has_gaps: bool


def shard_picture(picture: dict[str, Any]) -> Element:
    ranks = range(picture["ranks"])
    rows = (_row(name, _parts(held), ranks) for name, held in picture["weights"].items())
    return table(["weight", *(f"rank {rank}" for rank in ranks)], rows, "shards")


def _parts(held: str) -> list[_Part]:
    """Reads what `shard_map.in_short` writes."""
    parts = []
    for found in filter(None, map(_PART.fullmatch, held.split("; "))):
        ends = [span.partition(":") for span in found["box"].split(", ")]
        spans = {dim: (int(start), int(stop)) for dim, (start, _, stop) in enumerate(ends) if start}
        ranks = [int(rank) for rank in re.findall(r"\d+", found["ranks"])]
        parts.append(_Part(found[0], spans, ranks, bool(found["count"])))
    return parts


def _row(name: str, parts: list[_Part], ranks: range) -> Element:
    # Every element is held somewhere, so the furthest end is the size.
    sizes: dict[int, int] = {}
    for dim, (_, stop) in (item for part in parts for item in part.spans.items()):
        sizes[dim] = max(stop, sizes.get(dim, 0))
    boxes = (
        tag("div", (_filled(part, sizes) for part in parts if rank in part.ranks), class_="box")
        for rank in ranks
    )
    return tag("tr", tag("th", name, scope="row"), (tag("td", box) for box in boxes))


def _filled(part: _Part, sizes: dict[int, int]) -> Element:
    """The first dimension runs down, and the next that is cut runs across."""
    across = min(sizes.keys() - {0}, default=1)
    style = ""
    for dim, offset, extent in ((0, "top", "height"), (across, "left", "width")):
        size = sizes.get(dim, 1)
        start, stop = part.spans.get(dim, (0, size))
        style += f"{offset}:{start / size:.1%};{extent}:{(stop - start) / size:.1%};"
    kind = "gaps" if part.has_gaps else "copy" if len(part.ranks) > 1 else "own"
    return tag("i", class_=kind, style=style, title=part.text)
