"""Moves the special tokens into a small vocabulary."""

import re
from collections.abc import Iterator
from typing import Any

from conformance.families.discovery.config_fields import Values

_SPECIAL = re.compile(r"token_(ids?|index)$|^(pad|bos|eos|unk|mask)_index$|^padding_idx$")


def token_mapping(values: Values, vocabulary: int) -> dict[int, int]:
    """Equal ids stay equal, and their order stays. Those that don't fit go to the vocabulary's end."""
    ids = sorted(set(_special_ids(values)))
    return {each: min(each, vocabulary - len(ids) + place) for place, each in enumerate(ids)}


def moved_tokens(values: Values, mapping: dict[int, int]) -> Values:
    def moved(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(moved, value))
        return mapping.get(value, value) if type(value) is int else value

    return {name: moved(value) for name, value in values.items() if _SPECIAL.search(name)}


def _special_ids(values: Values) -> Iterator[int]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _special_ids(value)
        elif _SPECIAL.search(name):
            yield from (each for each in (value if isinstance(value, list) else [value]) if type(each) is int)
