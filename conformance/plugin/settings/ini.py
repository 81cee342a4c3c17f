"""The plugin's keys in pytest's configuration file."""

import difflib
import re
from typing import Any

import pytest

from conformance.plugin.options import OPTIONS

_KEYS = ("hp_strict", "hp_fail_stale", "hp_trust_remote_code", *(option.ini for option in OPTIONS))
# pytest leaves it in the value. The spaces tell it from a path's `#`, and quotes from a JSON string's.
_BEFORE_A_COMMENT = re.compile(r'((?:"[^"]*"|[^"])*?)\s+[#;](?:\s.*)?')


def ini_value(config: pytest.Config, key: str) -> Any:
    try:
        value = config.getini(key)
    except (TypeError, ValueError) as error:
        raise pytest.UsageError(f"{key} in {config.inipath}: {error}") from None
    if isinstance(value, bool) or not config.inipath or config.inipath.suffix == ".toml":
        return value
    return _without_comment(value) if isinstance(value, str) else list(map(_without_comment, value))


def refuse_misspelt_keys(config: pytest.Config) -> None:
    """pytest only warns, and the gate would pass without its list or its snapshots."""
    # pytest has no public way to list the file's keys.
    for key in sorted(config._get_unknown_ini_keys()):
        if key.lower().lstrip("-").startswith(("hp_", "hp-")):
            nearest = difflib.get_close_matches(key.lower(), _KEYS, n=1, cutoff=0)[0]
            raise pytest.UsageError(f"{key} in {config.inipath}: unknown key; did you mean {nearest}?")


def _without_comment(text: str) -> str:
    return found[1] if (found := _BEFORE_A_COMMENT.fullmatch(text)) else text
