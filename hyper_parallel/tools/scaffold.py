"""An inferred recipe as a file to edit."""

import json
from typing import Any

from hyper_parallel.autorecipe.inference import Inferred


def as_data(inferred: Inferred) -> dict[str, Any]:
    return inferred.recipe.model_dump(mode="json", exclude_unset=True)


def as_yaml(inferred: Inferred) -> str:
    """JSON is YAML, and quotes whatever a name holds. The notes become comments."""
    data = as_data(inferred)
    entries = data.pop("plan_overrides")
    lines = [f"{key}: {json.dumps(value)}" for key, value in data.items()]
    lines.append("plan_overrides:" if entries else "plan_overrides: []")
    for entry in entries:
        items = [f"{key}: {json.dumps(value)}" for key, value in entry.items()]
        one_line = f"  - {{{', '.join(items)}}}"
        lines.append(one_line if len(one_line) <= 110 else "  - " + "\n    ".join(items))
    return "\n".join([*lines, *(f"# {note}" for note in inferred.notes)])
