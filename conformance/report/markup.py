"""HTML as a tree, so that whatever a user's code names or says can only be text."""

from collections.abc import Iterable
from xml.etree.ElementTree import Element


def tag(name: str, *content: Element | str | Iterable[Element], **attributes: object) -> Element:
    """`class_` and `text_anchor` become `class` and `text-anchor`."""
    element = Element(name, {key.strip("_").replace("_", "-"): str(each) for key, each in attributes.items()})
    for part in content:
        if not isinstance(part, str):
            element.extend([part] if isinstance(part, Element) else list(part))
        elif len(element):
            element[-1].tail = (element[-1].tail or "") + part
        else:
            element.text = (element.text or "") + part
    return element


def table(titles: Iterable[str], rows: Iterable[Element], kind: str) -> Element:
    head = tag("thead", tag("tr", (tag("th", title, scope="col") for title in titles)))
    return tag("div", tag("table", head, tag("tbody", rows), class_=kind), class_="scrolls")


def folded(title: str, *content: Element | Iterable[Element], is_open: bool = False) -> Element:
    return tag("details", tag("summary", title), *content, **({"open": ""} if is_open else {}))
