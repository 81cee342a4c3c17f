"""Matches a typed name to one of the choices."""

import difflib
import re
from collections.abc import Collection

from conformance.plugin.options import Option

_CHOICES_SHOWN = 30


def find_name(typed: str, choices: Collection[str]) -> str | None:
    return typed if typed in choices else {_bare(choice): choice for choice in choices}.get(_bare(typed))


def one_of(option: Option, typed: str, choices: Collection[str]) -> str:
    if found := find_name(typed, choices):
        return found
    by_bare_name = {_bare(choice): choice for choice in choices}
    nearest = difflib.get_close_matches(_bare(typed), by_bare_name, n=1)
    hint = f"did you mean {by_bare_name[nearest[0]]}? The" if nearest else "the"
    shown = ", ".join(choices) if len(choices) <= _CHOICES_SHOWN else "in --hp-list"
    raise option.error(typed, f"unknown name; {hint} choices are {shown}")


def _bare(name: str) -> str:
    return re.sub(r"[-_.]", "", name.lower())
