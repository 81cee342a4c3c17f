"""Reads the options. Every mistake in them is a usage error, raised before any rank starts."""

import contextlib
import difflib
import importlib.util
import json
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib.machinery import PathFinder
from pathlib import Path
from typing import TypeVar

import pytest

from conformance.baselines.known_failures import KnownFailure, read_known_failures
from conformance.baselines.passing import PassingList, read_ids
from conformance.baselines.spellings import Speller, port_spellings
from conformance.baselines.stored_cases import Stored, with_stored_cases
from conformance.checks import CHECKS
from conformance.families.catalogue import FAMILIES
from conformance.families.features import FEATURES
from conformance.families.subject import EVERY_RULE, Family, Fields
from conformance.judge.process import JudgeFailed, JudgeProcess
from conformance.plan.cases import Case, PortSpec
from conformance.plan.conditions import find_variant, named_models
from conformance.plan.limits import Limits
from conformance.plan.meshes import Mesh, parse_mesh
from conformance.plan.selection import Selection, select_cases
from conformance.plugin import options
from conformance.plugin.options import Option
from conformance.plugin.settings.checkpoints import find_checkpoint
from conformance.plugin.settings.coverage_options import read_coverage_plan
from conformance.plugin.settings.family_names import named_families
from conformance.plugin.settings.names import one_of
from conformance.plugin.settings.request import Request
from conformance.plugin.settings.shrinking import shrunk_family
from conformance.ports.built_in import BUILT_IN, GENERATED_PORT, LIBRARY_PORT, TRANSFORMERS_PORT
from conformance.report.coverage_table import CoveragePlan
from conformance.text import encodable

Value = TypeVar("Value")

_AS_GOOD_AS_NO_LIMIT = 1e12


@dataclass(frozen=True)
class Settings(Selection):
    strict: bool
    snapshots: Path | None
    known_failures: list[KnownFailure]
    report: Path | None
    passing: PassingList | None
    updates_passing: bool
    coverage: CoveragePlan | None
    model_as_typed: str | None

    @property
    def stored(self) -> Stored:
        return Stored(self.passing, self.known_failures, self.snapshots, self.model_as_typed)

    def cases(self) -> list[Case]:
        if not (planned := select_cases(self)):
            raise pytest.UsageError(
                "no case is left: these checks apply to none of these families, or the port has no axis "
                "for them; see --hp-list"
            )
        return with_stored_cases(planned, self, self.stored)


def read_settings(request: Request, judge: JudgeProcess) -> Settings:
    try:
        settings = _read(request, judge)
        _try_out(request, settings, judge)
        ports = [with_declaration(port, settings.limits, settings.timeout, judge) for port in settings.ports]
        for port in ports:
            _require_known_declines(port, settings.families)
        return replace(settings, ports=ports)
    except JudgeFailed as failed:
        raise pytest.UsageError(f"{failed}\n{failed.output}") from None


def _require_known_declines(port: PortSpec, families: list[Family]) -> None:
    conditions = (each.name for family in (*FAMILIES.values(), *families) for each in family.variants[1:])
    known = [*FEATURES, *dict.fromkeys(conditions)]
    for name in sorted(port.declared.declines.difference(known)):
        hints = [f"did you mean {close}?" for close in difflib.get_close_matches(name, known, 1)]
        hint = (
            hints[0] if hints else f"the features are {', '.join(FEATURES)}; --hp-list shows the conditions"
        )
        raise options.PORT.error(encodable(port.as_typed), f"it declines {name!r}, which is unknown; {hint}")


def with_declaration(port: PortSpec, limits: Limits, timeout: float, judge: JudgeProcess) -> PortSpec:
    if built_in := BUILT_IN.get(port.target):
        return replace(port, declared=built_in.declared)
    if isinstance(declared := judge.declaration_of(port, limits, timeout), str):
        raise options.PORT.error(encodable(port.as_typed), f"the port can't be loaded: {encodable(declared)}")
    return replace(port, declared=declared)


def _read(request: Request, judge: JudgeProcess) -> Settings:
    def choice(option: Option, *choices: str) -> str:
        return one_of(option, request.value(option) or choices[0], choices)

    meshes = _meshes(request)
    listed = _passing(request)
    # Those from which a stored file may have named a port.
    folders = [request.folder, request.defaults_folder.resolve(), *([listed[0].parent] if listed else [])]
    ports = [read_port(request, text) for text in request.values(options.PORT) or [LIBRARY_PORT]]
    ports = [replace(port, spellings=port_spellings(port.target, folders)) for port in ports]
    settings = Settings(
        families=[],
        ports=list(dict.fromkeys(ports)),
        meshes=list(dict.fromkeys(meshes)),
        checks=[one_of(options.CHECK, name, CHECKS) for name in request.names(options.CHECK)],
        variants=[],
        overrides=_overrides(request),
        checkpoint=None,
        level=choice(options.LEVEL, "quick", "full"),
        dtype=choice(options.DTYPE, "float64", "float32", "bfloat16"),
        seed=_parsed(options.SEED, request.value(options.SEED) or "0", _seed),
        timeout=_timeout(request),
        limits=_limits(request),
        rules=choice(options.RULES, LIBRARY_PORT, "torch"),
        strict=request.strict,
        snapshots=_folder(request, options.SNAPSHOTS),
        known_failures=_known_failures(request),
        report=_folder(request, options.REPORT),
        passing=None,
        updates_passing=request.updates_passing,
        coverage=read_coverage_plan(request),
        model_as_typed=request.value(options.SHRINK) or request.value(options.MODEL),
    )
    judge.keep_to(settings.limits)
    # The families come last, since they may have to wait for torch.
    checkpoint, families = _checkpoint_and_families(request, judge)
    for text in (text for family in families for text in family.meshes):
        _parsed(options.MESH, text, parse_mesh)
    variants = [_variant(name, families) for name in request.names(options.VARIANT)]
    speller = Speller(families, settings.ports)
    return replace(
        settings,
        families=families,
        variants=variants,
        checkpoint=checkpoint,
        known_failures=[entry.spelt_by(speller) for entry in settings.known_failures],
        passing=PassingList.of(*listed, speller) if listed else None,
    )


def _variant(typed: str, families: list[Family]) -> str:
    if any(find_variant(family, typed) for family in families):
        return typed
    known = dict.fromkeys(
        each.name for family in families for each in (*family.variants, *named_models(family).values())
    )
    if "+" in typed:
        raise options.VARIANT.error(typed, "no family has all these conditions, or they exclude one another")
    return one_of(options.VARIANT, typed, known)


def _try_out(request: Request, settings: Settings, judge: JudgeProcess) -> None:
    """The user's recipe, checkpoint, config fields and builders: only torch can tell whether they work."""
    recipes = [port.recipe for port in settings.ports if port.recipe]
    if options.RECIPE in request.typed and not recipes:
        raise options.RECIPE.error(
            request.values(options.RECIPE)[-1],
            f"only the {LIBRARY_PORT} port takes a recipe, and {GENERATED_PORT}",
        )
    for recipe in recipes:
        if problem := judge.ask("conformance.ports.hyper_parallel.tools:recipe_problem", recipe):
            raise options.RECIPE.error(request.values(options.RECIPE)[-1], " ".join(problem.split()))
    for family in settings.families:
        is_changed = (
            (settings.checkpoint or settings.overrides) and family != EVERY_RULE and not family.skip_reason
        )
        for variant in family.variants if family.reference_builder else family.variants[: bool(is_changed)]:
            asked = (settings.subject(family, variant), settings.limits, settings.timeout)
            if problem := judge.ask("conformance.judge.queries:reference_problem", *asked):
                given = [
                    f"{o.flag} {text}"
                    for o in (options.SHRINK, options.MODEL, options.CONFIG)
                    for text in request.values(o)
                ]
                named = " ".join(given) or f"{family.name} / {variant.name}"
                raise pytest.UsageError(f"{named}: the reference can't be used: {problem}")


def read_shrunk_family(request: Request, judge: JudgeProcess) -> Family | None:
    if (typed := request.value(options.SHRINK)) is None:
        return None
    if request.value(options.MODEL) is not None:
        raise options.SHRINK.error(typed, f"{options.MODEL.flag} names a model too; give one of them")
    seconds = _limits(request).seconds_for_reference(_timeout(request))
    family = shrunk_family(request, typed, _overrides(request), _meshes(request), seconds, judge)
    _require_named(request, options.SHRINK, family, judge)
    return family


def _checkpoint_and_families(request: Request, judge: JudgeProcess) -> tuple[str | None, list[Family]]:
    if shrunk := read_shrunk_family(request, judge):
        return None, [shrunk]
    typed = request.value(options.MODEL)
    if typed is None:
        if families := named_families(request, judge):
            return None, families
        raise pytest.UsageError(
            "say what to judge, with --hp-family, --hp-shrink or --hp-model; --hp-list shows the families"
        )
    checkpoint, family = _parsed(
        options.MODEL,
        typed,
        lambda text: find_checkpoint(
            text, request.path(options.MODEL, text), request.trusts_remote_code, request.names(options.FAMILY)
        ),
    )
    _require_named(request, options.MODEL, family, judge)
    return checkpoint, [family]


def _require_named(request: Request, option: Option, family: Family, judge: JudgeProcess) -> None:
    if options.FAMILY in request.typed and family.name not in [
        named.name for named in named_families(request, judge)
    ]:
        problem = f"it is a {family.name} model, which --hp-family does not name"
        raise option.error(request.values(option)[-1], problem)


def _meshes(request: Request) -> list[Mesh]:
    return [_parsed(options.MESH, text, parse_mesh) for text in request.values(options.MESH)]


def _overrides(request: Request) -> Fields:
    return tuple(_parsed(options.CONFIG, text, _field) for text in request.values(options.CONFIG))


def _timeout(request: Request) -> float:
    return _parsed(options.TIMEOUT, request.value(options.TIMEOUT) or "60", _amount_of("seconds"))


def _known_failures(request: Request) -> list[KnownFailure]:
    if (text := request.value(options.KNOWN_FAILURES)) is None:
        return []
    try:
        return read_known_failures(request.path(options.KNOWN_FAILURES, text))
    except (OSError, ValueError) as error:
        raise options.KNOWN_FAILURES.error(text, f"it can't be read: {error}") from None


def _passing(request: Request) -> tuple[Path, list[str]] | None:
    if (text := request.value(options.PASSING)) is None:
        if request.updates_passing:
            raise pytest.UsageError(f"{options.PASSING_UPDATE} needs {options.PASSING.flag} FILE")
        return None
    path = request.path(options.PASSING, text)
    if path.exists():
        try:
            return path, read_ids(path)
        except (OSError, ValueError) as error:
            raise options.PASSING.error(text, f"it can't be read: {error}") from None
    if not request.updates_passing:
        raise options.PASSING.error(text, f"there is no such file; {options.PASSING_UPDATE} writes it")
    return path, []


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


def _limits(request: Request) -> Limits:
    def given(option: Option, unit: str) -> float | None:
        text = request.value(option)
        return None if text is None else _parsed(option, text, _amount_of(unit))

    usual = Limits()
    return Limits(
        reference_seconds=given(options.REFERENCE_TIMEOUT, "seconds"),
        modules=math.ceil(given(options.MAX_MODULES, "modules") or usual.modules),
        rank_memory_gib=given(options.RANK_MEMORY, "GiB"),
        rank_output_mib=given(options.RANK_OUTPUT, "MiB") or usual.rank_output_mib,
    )


def _amount_of(unit: str) -> Callable[[str], float]:
    def parse(text: str) -> float:
        with contextlib.suppress(ValueError):
            if 0 < float(text) < math.inf:
                return min(float(text), _AS_GOOD_AS_NO_LIMIT)
        raise ValueError(f"write a number of {unit} above 0")

    return parse


def _folder(request: Request, option: Option) -> Path | None:
    if (text := request.value(option)) is None:
        return None
    folder = request.path(option, text)
    if folder.exists() and not folder.is_dir():
        raise option.error(text, "it is a file, not a folder")
    return folder


def read_port(request: Request, text: str) -> PortSpec:
    if text in BUILT_IN and BUILT_IN[text].takes_a_recipe:
        recipe = request.value(options.RECIPE)
        if recipe is not None and not request.path(options.RECIPE, recipe).is_file():
            raise options.RECIPE.error(recipe, "there is no such file")
        return PortSpec(text, text, str(request.path(options.RECIPE, recipe)) if recipe else None)
    if text in BUILT_IN:
        return PortSpec(text, text)
    source, _, name = text.rpartition(":")
    if not source or not name:
        raise options.PORT.error(
            text,
            f"write {LIBRARY_PORT}, {GENERATED_PORT}, {TRANSFORMERS_PORT}, "
            "package.module:name or path/file.py:name",
        )
    if source.endswith(".py"):
        if not (path := request.path(options.PORT, source)).is_file():
            raise options.PORT.error(text, f"there is no file {path}")
        return PortSpec(text, f"{path}:{name}")
    # Only the top package is looked up: going deeper would run the port's code in this process.
    package = source.partition(".")[0]
    here = [str(request.folder)]
    if not package.isidentifier() or not (
        PathFinder.find_spec(package, here) or importlib.util.find_spec(package)
    ):
        raise options.PORT.error(text, f"there is no module {package!r}")
    return PortSpec(text, text)
