"""From --hp-shrink to the family of one small model."""

import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

from conformance.families.catalogue import FAMILIES
from conformance.families.subject import LAYER_COUNT, Family, Fields, Shrinkage
from conformance.judge.process import JudgeProcess
from conformance.plan.meshes import Mesh
from conformance.plugin import options
from conformance.plugin.settings.model_configs import ModelConfig, find_config
from conformance.plugin.settings.request import Request

_MAX_LAYERS = 1000
_SPLIT_BY = {"tp": r"heads?$|intermediate_size$|vocab_size$", "ep": r"experts$"}


def shrunk_family(
    request: Request, typed: str, overrides: Fields, meshes: list[Mesh], seconds: float, judge: JudgeProcess
) -> Family:
    try:
        config = find_config(typed, request.path(options.SHRINK, typed))
        for name, layers in _layer_counts(config.values):
            if not 0 <= layers <= _MAX_LAYERS:
                raise ValueError(f"{name} is {layers:,}, and a config may have up to {_MAX_LAYERS:,} layers")
        blank = _blank_family(config, request)
    except ValueError as error:
        raise options.SHRINK.error(typed, error) from None
    family = judge.ask("conformance.judge.queries:shrunk_family", blank, config.values, overrides, seconds)
    if isinstance(family, str):
        raise options.SHRINK.error(typed, family)
    notes = [*family.shrinkage.notes, *_divided_otherwise(family.shrinkage, meshes, dict(overrides))]
    if config.code and not family.code:
        notes.append(
            f"this is transformers' own {family.name}; {options.TRUST_REMOTE_CODE} runs the custom code"
        )
    if overrides:
        fields = ", ".join(f"{key}={value}" for key, value in overrides)
        notes.append(f"{options.CONFIG.flag} then sets {fields}")
    if "ep=" in (family.crossed_mesh or "") and not family.has_experts:
        family = replace(family, crossed_mesh=None)
    return replace(family, shrinkage=replace(family.shrinkage, notes=tuple(notes)))


def _blank_family(config: ModelConfig, request: Request) -> Family:
    """Without a config. The built-in types that have a tower all take images as Qwen does."""
    known = config.family(request.trusts_remote_code, request.names(options.FAMILY))
    is_built_in = known.name in FAMILIES and not known.code
    sees_images = known.sees_images or (is_built_in and bool(config.values.get("vision_config")))
    return Family(
        known.name, code=known.code, sees_images=sees_images, crossed_mesh=known.crossed_mesh, head=known.head
    )


def _divided_otherwise(
    shrinkage: Shrinkage, meshes: list[Mesh], overridden: Collection[str]
) -> Iterator[str]:
    """A port may then refuse the small model, or take another path, although the original suits it."""
    sizes = {
        (axis, size) for mesh in meshes for axis, size in (*mesh.axes, *mesh.options) if axis in _SPLIT_BY
    }
    for axis, size in sorted(sizes):
        names = [
            name
            for name, before, after in shrinkage.changes
            if re.search(_SPLIT_BY[axis], name) and name not in overridden and (before + after).isdecimal()
            if int(before) % size == 0 and int(after) % size
        ]
        if names:
            yield f"{axis}={size} divides only the original's {', '.join(names)}; see {options.CONFIG.flag}"


def _layer_counts(values: dict[str, Any]) -> Iterator[tuple[str, int]]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _layer_counts(value)
        elif LAYER_COUNT.search(name) and isinstance(value, int):
            yield name, value
