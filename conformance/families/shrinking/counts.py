"""Finds a config's counts, and makes them small in a way that a mesh can't tell."""

import math
import re

from conformance.families.discovery.config_fields import Values, is_count

# 2, 3 and 4 ranks divide a small count exactly if they divide the original.
_RANKS = 12
# Grouped matrix products in bfloat16 also need widths that 8 divides.
ALIGNED = 24


def divided_alike(original: int, least: int, divisors_of: int = _RANKS) -> int:
    """The smallest such count from `least` on. One that is small already stays."""
    alike = (
        count
        for count in range(least, original)
        if math.gcd(count, divisors_of) == math.gcd(original, divisors_of)
    )
    return next(alike, original)


def counts_named(values: Values, pattern: str) -> list[str]:
    return [name for name, value in values.items() if is_count(value) and re.fullmatch(pattern, name)]


def first_count(values: Values, *patterns: str) -> str | None:
    return next((name for pattern in patterns for name in counts_named(values, pattern)), None)
