"""transformers' causal-LM types, read from its source, so that a misspelt family is told without torch."""

import importlib.util
import re
from collections.abc import Collection
from pathlib import Path

from conformance.plugin import options
from conformance.plugin.settings.names import one_of

_TABLE = re.compile(r"^MODEL_FOR_CAUSAL_LM_MAPPING_NAMES = .*?^\)", re.MULTILINE | re.DOTALL)


def listed_types() -> list[str]:
    """Empty if transformers keeps its table elsewhere."""
    spec = importlib.util.find_spec("transformers")
    if not spec or not spec.origin:
        return []
    source = Path(spec.origin).parent / "models/auto/modeling_auto.py"
    table = _TABLE.search(source.read_text("utf-8")) if source.is_file() else None
    return re.findall(r'\(\s*"([^"]+)"\s*,', table[0]) if table else []


def refuse_if_unlisted(typed: str, choices: Collection[str]) -> None:
    if types := listed_types():
        one_of(options.FAMILY, typed, [*choices, *types])
