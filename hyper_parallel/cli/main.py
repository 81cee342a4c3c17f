"""Arguments, output and exit codes."""

import argparse
import json
import sys
from collections.abc import Callable, Sequence
from typing import Any

from hyper_parallel.cli import commands

_MODEL = "a model folder, a config.json, a model_type or a hub id"
_MESH = "axes and options, such as fsdp=8,tp=4,ep=8"
_RECIPE = "a recipe file (default: the family's own)"


def main(arguments: Sequence[str] | None = None) -> int:
    given = vars(_parser().parse_args(arguments))
    run, as_json = given.pop("run"), given.pop("json")
    try:
        answer = run(**given)
    except ValueError as error:
        print(f"hyper-parallel: error: {error}", file=sys.stderr)
        if as_json:
            print(json.dumps({"error": str(error)}))
        return 2
    except NotImplementedError as error:
        answer = commands.Answer({"refused": str(error)}, f"refused: {error}", is_good=False)
    print(json.dumps(answer.data, indent=1) if as_json else answer.text)
    return 0 if answer.is_good else 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="hyper-parallel",
        description="Look at models, draft recipes and generate code, with no weights and no ranks.",
        epilog="Bad input exits with 2.",
    )
    top = parser.add_subparsers(required=True, metavar="COMMAND")
    _add(
        top,
        "inspect",
        commands.inspect_folder,
        "show a folder's config, shards and Git-LFS pointers; exits with 1 unless all weights are there",
        path="a model folder",
    )
    _add(
        top,
        "diff",
        commands.diff_models,
        "classify the differences of two models; exits with 1 if there are any",
        reference=_MODEL,
        candidate=_MODEL,
    )
    scaffold = _add(
        top,
        "scaffold",
        commands.scaffold_recipe,
        "print an inferred recipe; exits with 1 if it leaves a part of the model whole",
        model=_MODEL,
    )
    scaffold.add_argument("--mesh", default="tp=2", help="what it is proved for (default: tp=2)")
    _add(top, "schema", commands.recipe_schema, "print the JSON Schema of recipes")

    purpose = (
        "show layouts, the bytes on a rank and a step's collectives; exits with 1 if the mesh is refused"
    )
    plan = _add(top, "plan", commands.show_plan, purpose, model=_MODEL)
    plan.add_argument("--mesh", required=True, help=_MESH)
    plan.add_argument("--recipe", help=_RECIPE)
    plan.add_argument(
        "--dtype", choices=("bfloat16", "float16", "float32", "float64"), help="default: the config's"
    )
    plan.add_argument("--rows", type=int, default=1, help="of a data shard's batch (default: 1)")
    plan.add_argument("--length", type=int, default=4096, help="tokens in a row (default: 4096)")

    purpose = "write a model's parallel code as one modeling file, or check one"
    codegen = top.add_parser("codegen", help=purpose, description=purpose).add_subparsers(
        required=True, metavar="ACTION"
    )
    purpose = "write the modeling file, its diff against transformers' source, and a manifest"
    generate = _add(codegen, "generate", commands.generate_code, purpose, model=_MODEL)
    generate.add_argument("--output", "-o", default="generated", help="the folder (default: generated)")
    generate.add_argument("--recipe", help=_RECIPE)
    generate.add_argument("--mesh", default="tp=2", help="decides the recipe's `when` keys (default: tp=2)")
    check = _add(
        codegen, "check", commands.check_code, "exit with 1 if the recipe, the source or the file has drifted"
    )
    check.add_argument(
        "folder", nargs="?", default="generated", help="a generated folder (default: generated)"
    )
    return parser


def _add(
    subcommands: Any, name: str, run: Callable[..., commands.Answer], purpose: str, **positionals: str
) -> argparse.ArgumentParser:
    parser = subcommands.add_parser(name, help=purpose, description=purpose)
    for positional, meaning in positionals.items():
        parser.add_argument(positional, help=meaning)
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.set_defaults(run=run)
    return parser
