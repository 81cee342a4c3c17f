"""A finding's errors against their bounds, on a logarithmic scale."""

import math
from typing import Any
from xml.etree.ElementTree import Element

from conformance.report.markup import tag

_WIDTH, _HEIGHT = 900, 220
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 884, 14, 190
# float64's resolution. Anything smaller is drawn with the zeros.
_SMALLEST = 1e-16
_TICKS = 6


def error_plot(readings: list[dict[str, Any]], where: str) -> Element:
    """An error of None is NaN or infinite, and goes on the top line."""
    values = [each[key] for each in readings for key in ("error", "bound")]
    powers = [math.log10(max(value, _SMALLEST)) for value in values if value] or [0]
    low, high = math.floor(min(powers)) - 1, math.ceil(max(powers)) + (None in values)
    step = (_RIGHT - _LEFT) / len(readings)

    def y_of(value: float | None) -> float:
        power = high if value is None else math.log10(value) if value >= _SMALLEST else low
        return round(_BOTTOM - (power - low) / (high - low) * (_BOTTOM - _TOP), 1)

    plot = tag("svg", viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label="error against bound")
    for power in range(low, high + 1, math.ceil((high - low) / _TICKS)):
        y = y_of(10.0**power)
        plot.append(tag("line", x1=_LEFT, x2=_RIGHT, y1=y, y2=y, class_="grid"))
        plot.append(
            tag("text", f"1e{power}" if power > low else "0", x=_LEFT - 6, y=y + 4, text_anchor="end")
        )
    xs = [round(_LEFT + step * (place + 0.5), 1) for place in range(len(readings))]
    steps = (
        f"{x + side * step / 2:.1f},{y_of(each['bound'])}"
        for x, each in zip(xs, readings, strict=True)
        for side in (-1, 1)
    )
    plot.append(tag("polyline", points=" ".join(steps), class_="bound"))
    for x, each in zip(xs, readings, strict=True):
        title = tag(
            "title", f"{each['name']}: error {_shown(each['error'])}, allowed {_shown(each['bound'])}"
        )
        kind = "over" if _is_over(each) else "within"
        plot.append(tag("circle", title, cx=x, cy=y_of(each["error"]), r=4, class_=kind))
    plot.append(tag("text", readings[0]["name"], x=_LEFT, y=_HEIGHT - 8))
    if readings[1:]:
        plot.append(tag("text", readings[-1]["name"], x=_RIGHT, y=_HEIGHT - 8, text_anchor="end"))
    # In the backward pass a finding may name a module, while the readings are of weights.
    names = [each["name"] for each in readings]
    inside = [x for x, name in zip(xs, names, strict=True) if name.startswith(f"{where}.")]
    wrong_there = [
        x for x, each in zip(xs, readings, strict=True) if each["name"] == where and _is_over(each)
    ]
    for x in (wrong_there or inside)[:1]:
        plot.append(tag("line", x1=x, x2=x, y1=_TOP, y2=_BOTTOM, class_="named"))
    caption = (
        "Relative error (dots) and its bound (line), in the order of the pass. "
        "The dashed line marks the place that the finding names."
    )
    return tag("figure", plot, tag("figcaption", caption))


def _is_over(reading: dict[str, Any]) -> bool:
    return reading["error"] is None or (reading["bound"] is not None and reading["error"] > reading["bound"])


def _shown(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.2g}"
