"""Hints for a misspelt name."""

import difflib
from collections.abc import Iterable


def nearest(word: object, valid: Iterable[str]) -> str:
    """The end of an error message."""
    found = difflib.get_close_matches(str(word)[:200], list(valid), n=1, cutoff=0)
    return f"; the nearest is {found[0]!r}" if found else ""
