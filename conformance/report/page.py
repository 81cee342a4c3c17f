"""index.html: what report.json holds, as one file that needs no network and runs no script."""

import json
from collections import Counter
from collections.abc import Callable, Iterator
from importlib.resources import files
from typing import Any
from xml.etree.ElementTree import Element, tostring

from conformance.checks import CHECKS
from conformance.report.causes import Cause, causes_of
from conformance.report.error_plot import error_plot
from conformance.report.markup import folded, table, tag
from conformance.report.matrix import Record, by_row_and_mesh, in_order, tally
from conformance.report.packing_picture import packing_picture
from conformance.report.shard_picture import shard_picture
from conformance.report.shrinkage import headline, shown

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_FAILURES_OPEN = 10
_SHARD_KEY = {"own": "on this rank alone", "copy": "on several ranks", "gaps": "only part of this range"}
_PACKING_KEY = {"own": "patches", "gaps": "padding"}
# By which a later run knows the page as one that it may replace.
TITLE = "Conformance report"


def render(report: dict[str, Any]) -> str:
    causes = causes_of(report["cases"])
    anchors = {case["id"]: f"failure-{number}" for number, cause in enumerate(causes) for case in cause.cases}
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        Element("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", TITLE),
        tag("style", files("conformance.report").joinpath("page.css").read_text("utf-8")),
    )
    sections = {
        "Cases": _matrix(report["cases"], anchors),
        "Failures": (
            _failure(cause, f"failure-{at}", at < _FAILURES_OPEN) for at, cause in enumerate(causes)
        ),
        "What was shrunk": _shrinkage(report.get("shrunk")),
        "Not judged": _remarks(report["cases"]),
        "Weights on the ranks": _pictures(report["shards"], shard_picture, _SHARD_KEY),
        "The encoder's packing": _pictures(report["packing"], packing_picture, _PACKING_KEY),
        "Coverage": _coverage(report["coverage"]),
    }
    body = tag("body", _heading(report))
    for title, parts in sections.items():
        if content := list(parts):
            body.append(tag("section", tag("h2", title), content))
    return "<!doctype html>\n" + tostring(tag("html", head, body, lang="en"), "unicode", method="html")


def _heading(report: dict[str, Any]) -> Iterator[Element]:
    yield tag("h1", "Conformance report")
    counts = tally(report["cases"])
    yield tag("p", (tag("span", f"{count} {status}", class_=status) for status, count in counts.items()))
    setting = [f"{name} {version}" for name, version in report["versions"].items()]
    if ranks := report["torchrun"]:
        setting.append("torchrun: {world_size} ranks on {nodes} nodes, {device}, {backend}".format(**ranks))
    yield tag("p", " · ".join(setting), class_="quiet")
    if run := report.get("run"):
        yield tag("p", f"{run['started']} · {run['dtype']} · seed {run['seed']}", class_="quiet")
        yield tag("pre", run["command"], class_="quiet")
    if not report["complete"]:
        yield tag("p", "Incomplete: the run had not reached its end when this was written.", class_="alert")
    for problem in report["problems"]:
        yield tag("p", problem, class_="alert")


def _matrix(cases: list[Record], anchors: dict[str, str]) -> Iterator[Element]:
    checks = [check for check in CHECKS if any(case["check"] == check for case in cases)]
    rows = [
        tag(
            "tr",
            tag("th", "" if place else title, scope="row"),
            tag("th", mesh, scope="row"),
            (_cell([case for case in row[mesh] if case["check"] == check], anchors) for check in checks),
        )
        for title, row in by_row_and_mesh(cases).items()
        for place, mesh in enumerate(in_order(row))
    ]
    if rows:
        yield table(["family", "mesh", *checks], rows, "matrix")


def _cell(cases: list[Record], anchors: dict[str, str]) -> Element:
    cell = tag("td")
    for status, count in tally(cases).items():
        own = [case for case in cases if case["status"] == status]
        link = {"href": f"#{anchors[own[0]['id']]}"} if status == "failed" else {}
        variants = ", ".join(case["variant"] for case in own)
        cell.append(tag("a" if link else "span", f"{count} {status}", class_=status, title=variants, **link))
    return cell


def _failure(cause: Cause, anchor: str, is_open: bool) -> Element:
    case, others = cause.cases[0], cause.others()
    finding = case["finding"]
    # The anchor is inside, so that following a link unfolds it.
    content = [tag("pre", finding["message"], id=anchor)]
    if finding["readings"]:
        content.append(error_plot(finding["readings"], finding["where"]))
    content.append(tag("pre", finding["rerun"], class_="quiet"))
    title = f"{case['id']}: {finding['kind']} at {finding['where']}"
    if others:
        title += f", and {len(cause.cases) - 1} more cases"
        content.append(folded("The cases that share this cause", tag("pre", "\n".join(others)), is_open=True))
    if output := case.get("output"):
        content.append(folded("What the ranks printed", tag("pre", output), is_open=False))
    return folded(title, content, is_open=is_open)


def _shrinkage(shrunk: dict[str, Any] | None) -> Iterator[Element]:
    if shrunk:
        yield tag("p", headline(shrunk))
        rows = (
            tag(
                "tr",
                tag("th", each["name"], scope="row"),
                (tag("td", shown(each[end])) for end in ("from", "to")),
            )
            for each in shrunk["fields"]
        )
        yield table(["field", "from", "to"], rows, "shrunk")
        yield from (tag("p", note) for note in shrunk["notes"])
        yield folded("The small config", tag("pre", json.dumps(shrunk["config"], indent=1)))


def _remarks(cases: list[Record]) -> Iterator[Element]:
    remarks = Counter((case["status"], case["reason"]) for case in cases if case["reason"])
    remarks.update(("note", note) for case in cases for note in case["notes"])
    rows = [
        tag("tr", tag("td", tag("span", f"{count} {status}", class_=status)), tag("td", reason))
        for (status, reason), count in sorted(remarks.items())
    ]
    if rows:
        yield table(["cases", "why"], rows, "remarks")


def _pictures(
    pictures: list[dict[str, Any]], draw: Callable[[dict[str, Any]], Element], key: dict[str, str]
) -> Iterator[Element]:
    if pictures:
        yield tag("p", (tag("span", tag("i", class_=kind), text) for kind, text in key.items()), class_="key")
    for place, picture in enumerate(pictures):
        yield folded(picture["case"], draw(picture), is_open=not place)


def _coverage(coverage: dict[str, Any] | None) -> Iterator[Element]:
    if coverage:
        titles = ["statements", "conformance", "unit tests", "both"]
        yield table(["package", *titles], map(_coverage_row, coverage["packages"]), "coverage")
        modules = table(["module", *titles], map(_coverage_row, coverage["modules"]), "coverage")
        yield folded("Each module", modules, is_open=True)


def _coverage_row(row: dict[str, Any]) -> Element:
    shares = ("-" if row[run] is None else f"{row[run]:.1f}%" for run in ("conformance", "unit", "both"))
    verdict = [tag("span", f"under {row['floor']:g}%", class_="failed")] if row["under_floor"] else []
    return tag(
        "tr",
        tag("th", row["name"], scope="row"),
        (tag("td", text) for text in (str(row["statements"]), *shares)),
        tag("td", tag("meter", value=row["both"], max=100), verdict),
    )
