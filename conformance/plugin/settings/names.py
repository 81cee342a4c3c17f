"""Matches a typed name to one of the choices."""

import difflib
from collections.abc import Collection

from conformance.plugin.options import Option
from conformance.text import bare_name, find_name

_CHOICES_SHOWN = 30


def one_of(option: Option, typed: str, choices: Collection[str]) -> str:
    if found := find_name(typed, choices):
        return found
    by_bare_name = {bare_name(choice): choice for choice in choices}
    nearest = difflib.get_close_matches(bare_name(typed), by_bare_name, n=1)
    hint = f"did you mean {by_bare_name[nearest[0]]}? The" if nearest else "the"
    shown = ", ".join(choices) if len(choices) <= _CHOICES_SHOWN else "in --hp-list"
    raise option.error(typed, f"unknown name; {hint} choices are {shown}")
