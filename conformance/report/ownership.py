"""Tells the files that an earlier run wrote, which may be replaced, from a user's of the same name."""

import json
from pathlib import Path

from conformance.report.page import TITLE

# coverage.py links to its manual from every file that it writes.
_COVERAGES_MARK = b"coverage.readthedocs.io"


def in_the_way_of_a_report(folder: Path) -> Path | None:
    report, page = folder / "report.json", folder / "index.html"
    if (content := _content(report)) and not _is_a_report(content):
        return report
    if (content := _content(page)) and f"<title>{TITLE}</title>".encode() not in content:
        return page
    return None


def in_the_way_of_coverage(folder: Path) -> Path | None:
    xml, pages = folder / "coverage.xml", folder / "html"
    if (content := _content(xml)) and _COVERAGES_MARK not in content:
        return xml
    # Its style sheet, script and pictures have plain names too.
    if any(pages.glob("*")):
        telling = [pages / "index.html"] if (pages / "index.html").exists() else pages.glob("*.html")
        if not any(_COVERAGES_MARK in _content(page) for page in telling):
            return pages
    return None


def _content(path: Path) -> bytes:
    return path.read_bytes() if path.exists() else b""


def _is_a_report(content: bytes) -> bool:
    try:
        return {"schema", "versions", "cases"} <= json.loads(content).keys()
    except (ValueError, AttributeError):
        return False
