"""transformers' causal-LM types, read from its source, so that a misspelt family is told without torch."""

import importlib.util
import re
from collections.abc import Collection
from pathlib import Path

from conformance.plugin import options
from conformance.plugin.settings.names import one_of

IMAGE_TEXT_MODELS = "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES"


def listed_types(name: str = "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES") -> list[str]:
    """Empty if transformers keeps its table elsewhere."""
    spec = importlib.util.find_spec("transformers")
    if not spec or not spec.origin:
        return []
    source = Path(spec.origin).parent / "models/auto/modeling_auto.py"
    pattern = re.compile(rf"^{name} = .*?^\)", re.MULTILINE | re.DOTALL)
    table = pattern.search(source.read_text("utf-8")) if source.is_file() else None
    return re.findall(r'\(\s*"([^"]+)"\s*,', table[0]) if table else []


def refuse_if_unlisted(typed: str, choices: Collection[str]) -> None:
    if types := listed_types():
        one_of(options.FAMILY, typed, [*choices, *types])
