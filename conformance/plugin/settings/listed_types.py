"""transformers' model types, read from its source, so that a misspelt family is told without torch."""

import functools
import importlib.util
import re
from collections.abc import Collection
from pathlib import Path

from conformance.families.heads import Head, Named, family_names
from conformance.plugin import options
from conformance.plugin.settings.names import one_of
from conformance.text import find_name


@functools.cache
def listed_families() -> dict[str, Named]:
    """Empty if transformers keeps its tables elsewhere."""
    spec = importlib.util.find_spec("transformers")
    if not spec or not spec.origin:
        return {}
    file = Path(spec.origin).parent / "models/auto/modeling_auto.py"
    source = file.read_text("utf-8") if file.is_file() else ""

    def classes_of(head: Head) -> dict[str, str]:
        table = re.search(rf"^{head.table} = .*?^\)", source, re.MULTILINE | re.DOTALL)
        return dict(re.findall(r'\(\s*"([^"]+)"\s*,[\s(]*"(\w+)"', table[0])) if table else {}

    return family_names(classes_of)


def refuse_if_unlisted(typed: str, choices: Collection[str]) -> None:
    if not (listed := listed_families()) or find_name(typed, [*choices, *listed]):
        return
    if model_type := find_name(typed.rpartition(".")[0], listed):
        heads = [model_type + head.suffix for head in Head if model_type + head.suffix in listed]
        if heads:
            raise options.FAMILY.error(typed, f"{model_type} has no such head; it has {', '.join(heads)}")
    one_of(options.FAMILY, typed, [*choices, *(each.name for each in listed.values())])
