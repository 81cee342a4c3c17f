"""The lines of a list that users edit, each with its comment apart."""

import re
from pathlib import Path
from typing import NamedTuple

# Within a word, `#` is part of a port's path.
_LINE = re.compile(r"(?P<entry>.*?)(?:(?:^|\s+)#|#(?=\s|$)|$)(?P<comment>.*)")


class Line(NamedTuple):
    number: int
    text: str
    entry: str
    comment: str


def read_lines(path: Path) -> list[Line]:
    try:
        content = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        number = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {number} is not UTF-8; save the file in that encoding") from None
    lines = []
    # Not `splitlines`, which also breaks a comment at characters that editors show within a line.
    for number, text in enumerate(content.removesuffix("\n").split("\n"), 1):
        found = _LINE.match(text.strip())
        assert found
        entry = re.sub(r"\s", " ", found["entry"])
        if not entry.isprintable():
            raise ValueError(f"line {number} has an invisible character: {entry!a}")
        lines.append(Line(number, text.strip(), entry, found["comment"].strip()))
    return lines
