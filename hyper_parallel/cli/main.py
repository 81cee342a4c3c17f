"""Arguments, output and exit codes."""

import argparse
import json
import sys
from collections.abc import Callable, Sequence

from hyper_parallel.cli import commands

_MODEL = "a model folder, a config.json, a model_type or a hub id"


def main(arguments: Sequence[str] | None = None) -> int:
    given = vars(_parser().parse_args(arguments))
    run, as_json = given.pop("run"), given.pop("json")
    try:
        answer = run(**given)
    except ValueError as error:
        print(f"hyper-parallel: error: {error}", file=sys.stderr)
        return 2
    print(json.dumps(answer.data, indent=1) if as_json else answer.text)
    return 0 if answer.is_good else 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="hyper-parallel",
        description="Look at models and draft recipes. No weight is loaded and no rank is started.",
        epilog="Bad input exits with 2.",
    )
    subcommands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, run: Callable[..., commands.Answer], purpose: str, **positionals: str) -> None:
        subparser = subcommands.add_parser(name, help=purpose, description=purpose)
        for positional, meaning in positionals.items():
            subparser.add_argument(positional, help=meaning)
        subparser.add_argument("--json", action="store_true", help="print JSON")
        subparser.set_defaults(run=run)

    add(
        "inspect",
        commands.inspect_folder,
        "show a folder's config, shards and Git-LFS pointers; exits with 1 unless all weights are there",
        path="a model folder",
    )
    add(
        "diff",
        commands.diff_models,
        "classify the differences of two models; exits with 1 if there are any",
        reference=_MODEL,
        candidate=_MODEL,
    )
    add(
        "scaffold",
        commands.scaffold_recipe,
        "print a first recipe; exits with 1 if it leaves a part of the model whole",
        model=_MODEL,
    )
    add("schema", commands.recipe_schema, "print the JSON Schema of recipes")
    return parser
