"""The patches that each rank's vision tower ran, as bars on one scale."""

import re
from typing import Any
from xml.etree.ElementTree import Element

from conformance.report.markup import table, tag

_RUN = re.compile(r"padding x (?P<padding>\d+)|(?P<first>\d+)-(?P<last>\d+)")


def packing_picture(picture: dict[str, Any]) -> Element:
    batches = {name: [_runs(text) for text in by_rank] for name, by_rank in picture["batches"].items()}
    longest = max(sum(length for _, length in runs) for by_rank in batches.values() for runs in by_rank)
    rows = (
        tag(
            "tr",
            tag("th", "" if rank else name, scope="row"),
            tag("td", str(rank)),
            tag("td", str(sum(length for _, length in runs))),
            tag("td", tag("div", (_bar(*run, longest) for run in runs), class_="bars")),
        )
        for name, by_rank in batches.items()
        for rank, runs in enumerate(by_rank)
    )
    return table(["batch", "rank", "rows", "patches"], rows, "packing")


def _runs(text: str) -> list[tuple[str, int]]:
    """Each run's label, which is empty for padding, and its length."""
    return [
        ("", int(run["padding"])) if run["padding"] else (run[0], int(run["last"]) - int(run["first"]) + 1)
        for run in _RUN.finditer(text)
    ]


def _bar(label: str, length: int, longest: int) -> Element:
    title = f"patches {label}" if label else f"padding x {length}"
    return tag(
        "i", label, class_="own" if label else "gaps", style=f"width:{length / longest:.3%}", title=title
    )
