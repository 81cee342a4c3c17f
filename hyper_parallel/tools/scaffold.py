"""An inferred recipe as a file to edit."""

import json
from collections.abc import Mapping
from typing import Any

from hyper_parallel.autorecipe.inference import Inferred, infer_recipe


def scaffold(model: Any, sizes: Mapping[str, int]) -> Inferred:
    """Proved for `sizes`. A file meets other meshes too, so each other axis is proved as well, or refused."""
    sizes = {axis: size for axis, size in sizes.items() if size > 1}
    asked = inferred = infer_recipe(model, sizes)
    refuses = {}
    for axis in ("fsdp", "tp", "cp", "pp", "sp"):
        if axis in sizes:
            continue
        try:
            wider = infer_recipe(
                model, sizes | {axis: 2} | ({"tp": sizes.get("tp", 2)} if axis == "sp" else {})
            )
        except NotImplementedError as error:
            refuses[axis] = str(error)
        else:
            inferred, sizes = wider, sizes | {axis: 2}
    return Inferred(inferred.recipe.model_copy(update={"refuses": refuses} if refuses else {}), asked.notes)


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
