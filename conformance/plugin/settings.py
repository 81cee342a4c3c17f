"""Reads the options. Every mistake in them is a usage error, raised before any rank starts."""

import difflib
import importlib.util
import json
import math
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from importlib.machinery import PathFinder
from pathlib import Path
from typing import TypeVar

import pytest

from conformance.cases import CHECKS, LIBRARY_PORT, PortSpec
from conformance.families.catalogue import FAMILIES
from conformance.families.subject import EVERY_RULE, Family, Fields
from conformance.meshes import Mesh, parse_mesh
from conformance.plugin import options
from conformance.plugin.checkpoints import find_checkpoint
from conformance.plugin.options import Option

Value = TypeVar("Value")


@dataclass(frozen=True)
class Settings:
    """Empty `meshes`, `checks` and `variants` leave the choice to the family."""

    families: list[Family]
    ports: list[PortSpec]
    meshes: list[Mesh]
    checks: list[str]
    variants: list[str]
    overrides: Fields
    checkpoint: str | None
    level: str
    dtype: str
    seed: int
    timeout: float
    rules: str
    strict: bool
    snapshots: Path | None
    report: Path | None


def read_settings(config: pytest.Config) -> Settings:
    checkpoint, families = _checkpoint_and_families(config)
    variants = dict.fromkeys(variant.name for family in families for variant in family.variants)
    return Settings(
        families=families,
        ports=list(
            dict.fromkeys(_port(config, text) for text in options.PORT.values(config) or [LIBRARY_PORT])
        ),
        meshes=list(
            dict.fromkeys(_parsed(options.MESH, text, parse_mesh) for text in options.MESH.values(config))
        ),
        checks=[_one_of(options.CHECK, name, CHECKS) for name in options.CHECK.names(config)],
        variants=[_one_of(options.VARIANT, name, variants) for name in options.VARIANT.names(config)],
        overrides=tuple(_parsed(options.CONFIG, text, _field) for text in options.CONFIG.values(config)),
        checkpoint=checkpoint,
        level=_one_of(options.LEVEL, options.LEVEL.value(config) or "quick", ("quick", "full")),
        dtype=_one_of(
            options.DTYPE, options.DTYPE.value(config) or "float64", ("float64", "float32", "bfloat16")
        ),
        seed=_parsed(options.SEED, options.SEED.value(config) or "0", _seed),
        timeout=_parsed(options.TIMEOUT, options.TIMEOUT.value(config) or "60", _seconds),
        rules=_one_of(options.RULES, options.RULES.value(config) or LIBRARY_PORT, (LIBRARY_PORT, "torch")),
        strict=config.getoption("--hp-strict") or config.getini("hp_strict"),
        snapshots=_folder(config, options.SNAPSHOTS),
        report=_folder(config, options.REPORT),
    )


def named_families(config: pytest.Config) -> list[Family]:
    choices = {name: [family] for name, family in FAMILIES.items()} | {
        "all": [*FAMILIES.values(), EVERY_RULE]
    }
    for family in FAMILIES.values():
        for group in family.groups:
            choices.setdefault(group, []).append(family)
    names = [_one_of(options.FAMILY, name, choices) for name in options.FAMILY.names(config)]
    return list(dict.fromkeys(family for name in names for family in choices[name]))


def _checkpoint_and_families(config: pytest.Config) -> tuple[str | None, list[Family]]:
    typed = options.MODEL.value(config)
    if typed is None:
        if families := named_families(config):
            return None, families
        raise pytest.UsageError(
            "say what to judge, with --hp-family or --hp-model; --hp-list shows the families"
        )
    checkpoint, family = _parsed(
        options.MODEL, typed, lambda text: find_checkpoint(text, options.MODEL.path(config, text))
    )
    if config.getoption(options.FAMILY.flag) and family.name not in [
        named.name for named in named_families(config)
    ]:
        raise options.MODEL.error(typed, f"it is a {family.name} model, which --hp-family does not name")
    return checkpoint, [family]


def _one_of(option: Option, typed: str, choices: Collection[str]) -> str:
    def bare(name: str) -> str:
        return re.sub(r"[-_.]", "", name.lower())

    by_bare_name = {bare(choice): choice for choice in choices}
    if bare(typed) in by_bare_name:
        return by_bare_name[bare(typed)]
    nearest = difflib.get_close_matches(bare(typed), by_bare_name, n=1)
    hint = f"did you mean {by_bare_name[nearest[0]]}? " if nearest else ""
    raise option.error(
        typed, f"unknown name; {hint}the choices are {', '.join(choices)}".replace("? the", "? The")
    )


def _parsed(option: Option, text: str, parse: Callable[[str], Value]) -> Value:
    try:
        return parse(text)
    except ValueError as error:
        raise option.error(text, error) from None


def _field(text: str) -> tuple[str, str]:
    key, _, value = text.partition("=")
    try:
        return key.strip(), json.dumps(json.loads(value))
    except ValueError:
        raise ValueError(
            'write KEY=VALUE with a JSON value, such as true, 12 or "silu" with its quotes'
        ) from None


def _seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**32:
        raise ValueError("the seed is a whole number from 0 to 2**32 - 1")
    return int(text)


def _seconds(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ValueError("the timeout is a number of seconds above 0")
    return float(text)


def _folder(config: pytest.Config, option: Option) -> Path | None:
    if (text := option.value(config)) is None:
        return None
    folder = option.path(config, text)
    if folder.exists() and not folder.is_dir():
        raise option.error(text, "it is a file, not a folder")
    return folder


def _port(config: pytest.Config, text: str) -> PortSpec:
    if text == LIBRARY_PORT:
        recipe = options.RECIPE.value(config)
        if recipe and not options.RECIPE.path(config, recipe).is_file():
            raise options.RECIPE.error(recipe, "there is no such file")
        return PortSpec(text, text, str(options.RECIPE.path(config, recipe)) if recipe else None)
    source, _, name = text.rpartition(":")
    if not source or not name:
        raise options.PORT.error(text, f"write {LIBRARY_PORT}, package.module:name or path/file.py:name")
    if source.endswith(".py"):
        if not (path := options.PORT.path(config, source)).is_file():
            raise options.PORT.error(text, f"there is no file {path}")
        return PortSpec(text, f"{path}:{name}")
    # Only the top package is looked up: going deeper would run the port's code in this process.
    package = source.partition(".")[0]
    here = [str(config.invocation_params.dir)]
    if not package.isidentifier() or not (
        PathFinder.find_spec(package, here) or importlib.util.find_spec(package)
    ):
        raise options.PORT.error(text, f"there is no module {package!r}")
    return PortSpec(text, text)
