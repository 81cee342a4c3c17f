"""What each subcommand finds, as JSON and as text."""

import json
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from hyper_parallel.cli.plan_text import plan_text
from hyper_parallel.codegen.files import MANIFEST, find_drift, write_folder
from hyper_parallel.core.mesh import AXES, OPTIONS, parse_sizes
from hyper_parallel.recipes.schema import Recipe
from hyper_parallel.tools.empty_model import empty_model
from hyper_parallel.tools.model_integration.model_folder import holds_weights
from hyper_parallel.tools.model_integration.structure_inventory import (
    ModelInventory,
    build_model_inventory,
    diff_inventories,
    inspect_local_model_assets,
)
from hyper_parallel.tools.plan import plan_model
from hyper_parallel.tools.scaffold import as_data, as_yaml, scaffold


@dataclass(frozen=True)
class Answer:
    data: Any
    text: str
    is_good: bool = True


def inspect_folder(path: str) -> Answer:
    found = inspect_local_model_assets(path)
    config, checkpoint = found["config"], found["checkpoint"]
    counts, pointers = Counter(checkpoint["weight_map"].values()), checkpoint["lfs_pointers"]
    lines = [found["path"], f"model_type: {config.get('model_type', 'unknown')}"]
    lines += [f"  {key}: {json.dumps(value)}" for key, value in config.items() if key != "model_type"]
    lines.append(f"tensors: {len(checkpoint['keys'])}")
    shards = [name for name in found["files"] if name.endswith(".safetensors") and not name.startswith(".")]
    for name in sorted({*counts, *shards}):
        is_whole = holds_weights(Path(found["path"], name))
        lines.append(f"  {name}: {counts[name] if is_whole else 'missing or not whole'}")
    for name, pointer in pointers.items():
        fetched = "fetched" if pointer["payload_available"] else "not fetched"
        lines.append(f"Git-LFS pointer: {name}, for {pointer['payload_size']} bytes, {fetched}")
    lines.append(f"weights: {'all there' if checkpoint['weights_available'] else 'not all there'}")
    return Answer(found, "\n".join(lines), checkpoint["weights_available"])


def diff_models(reference: str, candidate: str) -> Answer:
    sides = [_inventory(source) for source in (reference, candidate)]
    if not all(side.checkpoint and side.checkpoint["keys"] for side in sides):
        sides = [replace(side, checkpoint=None) for side in sides]
    differences = diff_inventories(sides[0], sides[1])
    lines = [f"{each.category.value:24} {each.path}: {each.reason}" for each in differences]
    counts = Counter(each.category.value for each in differences)
    lines.append(", ".join(f"{count} {category}" for category, count in counts.items()) or "no differences")
    return Answer([each.to_dict() for each in differences], "\n".join(lines), not differences)


def _inventory(source: str) -> ModelInventory:
    checkpoint = (
        inspect_local_model_assets(source)["checkpoint"] if Path(source).expanduser().is_dir() else None
    )
    inventory = build_model_inventory(empty_model(source), source=source, checkpoint=checkpoint)
    for entry in (
        *inventory.parameters,
        *inventory.buffers,
    ):  # the meta device was our choice, not the model's
        del entry["device"], entry["is_meta"]
    return inventory


def scaffold_recipe(model: str, mesh: str) -> Answer:
    inferred = scaffold(empty_model(model), _sizes_of_groups(mesh))
    left_whole = {note.part: note.why for note in inferred.notes if note.extra_bytes}
    return Answer({"recipe": as_data(inferred), "left_whole": left_whole}, as_yaml(inferred), not left_whole)


def show_plan(model: str, mesh: str, recipe: str | None, dtype: str | None, rows: int, length: int) -> Answer:
    if min(rows, length) < 1:
        raise ValueError(f"--rows {rows} and --length {length} must be above 0")
    plan = plan_model(partial(empty_model, model, dtype), _sizes(mesh), recipe, rows, length)
    return Answer(plan, plan_text(plan))


def generate_code(model: str, output: str, recipe: str | None, mesh: str) -> Answer:
    sizes = _sizes(mesh)
    plan_model(partial(empty_model, model), sizes, recipe, 1, 1)  # shows that the recipe can split the model
    folder, recipe_file = Path(output).expanduser(), Path(recipe).expanduser() if recipe else None
    manifest = write_folder(folder, empty_model(model), recipe_file, _sizes_of_groups(mesh))
    files = [str(folder / name) for name in (*manifest["sha256"], MANIFEST) if "." in name]
    lines = [f"wrote {file}" for file in files]
    lines += [
        f"written into the file: {entry}: {how}" for entry, how in manifest["written_replacements"].items()
    ]
    lines += [
        f"left for run time: {entry}: {why}" for entry, why in manifest["run_time_replacements"].items()
    ]
    return Answer({"files": files, **manifest}, "\n".join(lines))


def check_code(folder: str) -> Answer:
    drift = find_drift(Path(folder).expanduser())
    return Answer({"drift": drift}, "\n".join(drift) or f"{folder} is up to date", not drift)


def _sizes(mesh: str) -> dict[str, int]:
    sizes = parse_sizes(mesh, OPTIONS)
    if list(sizes) == ["ep"]:
        return {"fsdp": sizes["ep"], **sizes}
    if sizes.keys() <= set(OPTIONS):
        raise ValueError(f"--mesh {mesh} has none of the axes {', '.join(AXES)}")
    return sizes


def _sizes_of_groups(mesh: str) -> dict[str, int]:
    """As a run has them, where sp is as large as tp."""
    sizes = _sizes(mesh)
    return sizes | {"sp": sizes.get("tp", 1) if "sp" in sizes else 1}


def recipe_schema() -> Answer:
    schema = Recipe.model_json_schema()
    return Answer(schema, json.dumps(schema, indent=1))
