"""The command-line options and their ini twins."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import pytest


@dataclass(frozen=True)
class Option:
    flag: str
    ini: str
    metavar: str
    help: str
    repeatable: bool = False

    def error(self, value: str, problem: object) -> pytest.UsageError:
        return pytest.UsageError(f"{self.flag} {value}: {problem}")


FAMILY = Option("--hp-family", "hp_families", "NAME", "a family, a group, all, or a model_type[.head]", True)
PORT = Option(
    "--hp-port",
    "hp_ports",
    "SPEC",
    "hyper_parallel (default), generated, transformers, package.module:name or file.py:name",
    True,
)
MESH = Option("--hp-mesh", "hp_meshes", "MESH", "a mesh such as tp=2 (default: the family's own)", True)
CHECK = Option("--hp-check", "hp_checks", "A,B", "only these checks (default: all that apply)", True)
VARIANT = Option(
    "--hp-variant",
    "hp_variants",
    "A,B",
    "only these models: variants, merged ones, or conditions joined with +",
    True,
)
CONFIG = Option(
    "--hp-config", "hp_config", "KEY=VALUE", "set a config field to a JSON value in every variant", True
)
MODEL = Option("--hp-model", "hp_model", "PATH_OR_ID", "a real checkpoint in place of the small configs")
SHRINK = Option(
    "--hp-shrink",
    "hp_shrink",
    "PATH_OR_ID",
    "a config.json, model folder or hub id, shrunk to a small model of the same structure",
)
RECIPE = Option("--hp-recipe", "hp_recipe", "FILE", "a recipe for the hyper_parallel and generated ports")
LEVEL = Option(
    "--hp-level",
    "hp_level",
    "LEVEL",
    "quick (default): a few merged models; or full: every variant on every mesh",
)
DTYPE = Option("--hp-dtype", "hp_dtype", "DTYPE", "float64 (default), float32 or bfloat16")
SEED = Option("--hp-seed", "hp_seed", "N", "the seed of weights, batches and drawn examples (default: 0)")
TIMEOUT = Option("--hp-timeout", "hp_timeout", "S", "the longest a rank may wait for another (default: 60)")
REFERENCE_TIMEOUT = Option(
    "--hp-reference-timeout",
    "hp_reference_timeout",
    "S",
    "the longest the reference may compute at a stretch (default: 120, more for a large model)",
)
MAX_MODULES = Option(
    "--hp-max-modules", "hp_max_modules", "N", "refuse a model with more modules (default: 10000)"
)
RANK_MEMORY = Option(
    "--hp-rank-memory", "hp_rank_memory", "GIB", "the memory of one rank (default: 4, more for a large model)"
)
RANK_OUTPUT = Option(
    "--hp-rank-output", "hp_rank_output", "MIB", "what one rank may print in a case (default: 100)"
)
LIMITS = (REFERENCE_TIMEOUT, MAX_MODULES, RANK_MEMORY, RANK_OUTPUT)
RULES = Option("--hp-rules", "hp_rules", "WHOSE", "the layout rules to judge: hyper_parallel or torch")
SNAPSHOTS = Option("--hp-snapshots", "hp_snapshots", "DIR", "compare with the snapshots in this folder")
KNOWN_FAILURES = Option(
    "--hp-known-failures", "hp_known_failures", "FILE", "the cases that are expected to fail"
)
REPORT = Option("--hp-report", "hp_report", "DIR", "write report.json and index.html into this folder")
PASSING = Option(
    "--hp-passing", "hp_passing", "FILE", "the cases that have passed, and may not be refused or skipped"
)
COV = Option(
    "--hp-cov", "hp_cov", "DIR", "measure coverage in the judge and the ranks; write HTML and XML here"
)
COV_SOURCE = Option(
    "--hp-cov-source", "hp_cov_sources", "A,B", "packages or paths to measure (default: hyper_parallel)", True
)
COV_UNIT = Option("--hp-cov-unit", "hp_cov_unit", "FILE", "coverage.py's data file from the unit tests")
COV_FLOORS = Option(
    "--hp-cov-floors", "hp_cov_floors", "FLOORS", "fail under these percentages, such as package=90,module=80"
)
FAIL_STALE = "--hp-fail-stale"
PASSING_UPDATE = "--hp-passing-update"
TRUST_REMOTE_CODE = "--hp-trust-remote-code"
OPTIONS = (
    FAMILY,
    PORT,
    MESH,
    CHECK,
    VARIANT,
    CONFIG,
    MODEL,
    SHRINK,
    RECIPE,
    LEVEL,
    DTYPE,
    SEED,
    TIMEOUT,
    *LIMITS,
    RULES,
    SNAPSHOTS,
    KNOWN_FAILURES,
    REPORT,
    PASSING,
    COV,
    COV_SOURCE,
    COV_UNIT,
    COV_FLOORS,
)


def add_options(parser: pytest.Parser) -> None:
    group = parser.getgroup("conformance", "parallel ports against their references")
    for option in OPTIONS:
        described = f"{option.help}; repeatable" if option.repeatable else option.help
        group.addoption(option.flag, action="append", metavar=option.metavar, help=described)
        if option.repeatable:
            parser.addini(option.ini, option.help, type="linelist")
        else:
            parser.addini(option.ini, option.help)
    strict_help = "a refused case fails, and so does one with weights that no batch reaches"
    group.addoption("--hp-strict", action="store_true", help=strict_help)
    parser.addini("hp_strict", strict_help, type="bool")
    stale_help = "a snapshot or an entry of the passing list that no case has fails the run"
    group.addoption(FAIL_STALE, action="store_true", help=stale_help)
    parser.addini("hp_fail_stale", stale_help, type="bool")
    trust_help = "run the custom modeling code of the model that --hp-shrink or --hp-model names"
    group.addoption(TRUST_REMOTE_CODE, action="store_true", help=trust_help)
    parser.addini("hp_trust_remote_code", trust_help, type="bool")
    group.addoption(PASSING_UPDATE, action="store_true", help="add the cases that pass to the passing list")
    group.addoption("--hp-list", action="store_true", help="list families, variants, meshes and checks")


def with_values_attached(args: Sequence[str]) -> list[str]:
    """Writes `--hp-report DIR` as `--hp-report=DIR`."""
    flags, words = {option.flag for option in OPTIONS}, list(args[:1])
    for previous, word in pairwise(args):
        if previous in flags:
            words[-1] += f"={word}"
        else:
            words.append(word)
    return words


def is_asked_for(config: pytest.Config) -> bool:
    """The ini keys only give defaults: they must not turn a project's plain test run into ours."""
    flags = [
        "--hp-strict",
        FAIL_STALE,
        PASSING_UPDATE,
        TRUST_REMOTE_CODE,
        *(option.flag for option in OPTIONS),
    ]
    return any(config.getoption(flag) for flag in flags)
