"""Text that can be printed, stored and sent from an xdist worker."""

import re
from collections.abc import Collection
from itertools import islice


def encodable(text: str) -> str:
    """Python reads a file name that is not UTF-8 with lone surrogates in it. These become `\\udce9`."""
    return text.encode(errors="backslashreplace").decode()


def find_name(typed: str, choices: Collection[str]) -> str | None:
    """Letter case, `-`, `_` and `.` don't matter."""
    return typed if typed in choices else {bare_name(each): each for each in choices}.get(bare_name(typed))


def bare_name(name: str) -> str:
    return re.sub(r"[-_.]", "", name.lower())


def some_of(names: Collection[str], limit: int = 4) -> str:
    """'a, b, c, d and 7 more'."""
    shown = ", ".join(islice(names, limit))
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit} more"
