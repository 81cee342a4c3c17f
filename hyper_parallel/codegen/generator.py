"""Edits transformers' modeling source for one model and recipe. It looks at structure, and at no name."""

import inspect
import sys
from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import libcst as cst
from torch import nn

from hyper_parallel.codegen.additions import Additions
from hyper_parallel.codegen.edits import (
    AbsoluteImports,
    ClassEdits,
    WithoutDecorator,
    assignments_in,
    edit_classes,
    method_of,
    only_calls,
)
from hyper_parallel.codegen.inline.builders import NotWritable, builder_of
from hyper_parallel.codegen.literals import as_source
from hyper_parallel.distributed.common.replacement import ReplacementContext
from hyper_parallel.distributed.expert_parallel.archetypes import recognise
from hyper_parallel.recipes.matching import Match, match_entries
from hyper_parallel.recipes.replacing import replace_modules
from hyper_parallel.recipes.schema import (
    Attention,
    Embedding,
    Entry,
    Experts,
    Head,
    Heads,
    Mlp,
    Recipe,
    Unsplit,
)
from hyper_parallel.recipes.targets import factory_of, only_rearranges

# These stay hooks on the module, since users call such modules on their own too.
_LOOK_UP = "Under tp: each rank looks up its own rows, then an all-reduce."
_JOIN = "Under tp: each rank computes its own logits, then an all-gather. Backward: an all-reduce."
_DISPATCH = "Under ep or tp: all-to-all to the ranks of the chosen experts, and back."
_HEADER = "Changed by `hyper-parallel codegen generate` from {}. Generate it again rather than edit it."


@dataclass(frozen=True)
class Generated:
    """By entry: the replacements that are `written`, and why others stay for `run_time`."""

    source: str
    text: str
    written: dict[str, str]
    run_time: dict[str, str]


def generate_modeling(model: Any, recipe: Recipe, sizes: Mapping[str, int]) -> Generated:
    """`model` is transformers' own, on any device, and is left as it is. `sizes` decide each `when`."""
    if any(part.config is not model.config for part in model.modules() if hasattr(part, "config_class")):
        raise NotImplementedError(
            f"{type(model).__name__} builds its parts through transformers' auto classes, which would not "
            "find the generated ones; generate its text model"
        )
    return _Generator(model, recipe, ReplacementContext(model.config, sizes)).run()


class _Generator:
    def __init__(self, model: nn.Module, recipe: Recipe, context: ReplacementContext) -> None:
        self._model, self._recipe, self._context = model, recipe, context
        self._module = sys.modules[type(model).__module__]
        self._source = inspect.getsource(self._module)
        self._tree = cst.parse_module(self._source)
        self._additions = Additions(self._module)
        self._edits: dict[str, ClassEdits] = defaultdict(ClassEdits)
        self._matches = match_entries(recipe, dict(model.named_modules()), context)
        self._written: dict[str, str] = {}
        self._run_time: dict[str, str] = {}

    def run(self) -> Generated:
        entries = [self._after_writing(entry) for entry in self._recipe.plan_overrides]
        with ExitStack() as undo:
            modules = replace_modules(self._model, self._matches, self._context, undo)
            for name, (title, entry) in self._matches.items():
                if title not in self._run_time:
                    self._write_boundaries(name, modules[name], entry)
        return Generated(
            self._source, self._text([each for each in entries if each]), self._written, self._run_time
        )

    def _after_writing(self, entry: Entry) -> dict[str, Any]:
        """Writes the entry's replacement into the file if it can. Returns what is left of it for run time."""
        rest = entry.model_dump(by_alias=True, exclude_unset=True)
        own = {name: match for name, match in self._matches.items() if match.entry is entry}
        if not entry.replace_module:
            return rest
        title = next((match.title for match in own.values()), repr(entry.match))
        try:
            self._write_replacement(entry, title, own)
        except NotWritable as reason:
            self._run_time[title] = str(reason)
            return rest
        except ValueError as error:
            raise ValueError(f"{title}: {error}") from None
        del rest["replace_module"]
        rest.pop("module_type", None)
        return {} if isinstance(entry, Unsplit) and not entry.local_compute_fn else rest

    def _write_replacement(self, entry: Entry, title: str, own: Mapping[str, Match]) -> None:
        assert entry.replace_module
        factory = factory_of(entry.replace_module)
        if not own or not self._context.has(entry.when):
            raise NotWritable("it applies to no module on the mesh that the file is generated for")
        builder = builder_of(factory, entry.replace_module.arguments)
        if not only_rearranges(entry.replace_module):
            raise NotWritable("it may need the weights' values, since it is not marked only_rearranges")
        sites = {self._site_of(name) for name in own}
        for name, _ in self._model.named_modules():
            if name and name not in own and self._site_of(name) in sites:
                raise NotWritable(f"{name} is built by the same line, and is not to be replaced")
        for owner, attribute in sorted(sites, key=str):
            if (definition := self._definition(owner)) is None or assignments_in(definition, attribute) != 1:
                raise NotWritable(f"the file has no single line that builds {owner.__name__}.{attribute}")
        for owner, attribute in sorted(sites, key=str):
            self._edits[owner.__name__].replaced[attribute] = self._additions.add(builder, attribute)
        self._written[title] = (
            f"{builder.target.component}, {'rendered' if builder.target.interface else 'imported'}"
        )

    def _site_of(self, name: str) -> tuple[type, str]:
        owner, _, attribute = name.rpartition(".")
        return type(self._model.get_submodule(owner)), attribute

    def _definition(self, kind: type) -> cst.ClassDef | None:
        if kind.__module__ != self._module.__name__:
            return self._additions.classes.get(kind)
        found = (each for each in self._tree.body if isinstance(each, cst.ClassDef))
        return next((each for each in found if each.name.value == kind.__name__), None)

    def _write_boundaries(self, name: str, module: nn.Module, entry: Entry) -> None:
        if isinstance(entry, Embedding | Head):
            owner, attribute = self._site_of(name)
            self._edits[owner.__name__].notes[attribute] = _LOOK_UP if isinstance(entry, Embedding) else _JOIN
        if isinstance(entry, Experts):
            owner, attribute = self._site_of(name)
            self._edits[owner.__name__].notes[attribute] = _DISPATCH
        if not isinstance(entry, Attention | Heads | Mlp):
            return
        block: nn.Module | None = module
        if isinstance(entry, Mlp) and entry.style == "moe" and (mixture := recognise(module)):
            attribute = next(each for each, child in module.named_children() if child is mixture.experts)
            self._edits[type(module).__name__].notes[attribute] = _DISPATCH
            block = mixture.shared_expert
        definition = self._definition(type(block))
        forward = definition and method_of(definition, "forward")
        if definition and forward and only_calls(definition, entry.output):
            edits = self._edits[definition.name.value]
            edits.summed = entry.output
            edits.inputs = [
                each.name.value for each in (*forward.params.params[1:], *forward.params.kwonly_params)
            ]

    def _text(self, entries: list[dict[str, Any]]) -> str:
        tree = self._tree.visit(AbsoluteImports(self._module.__package__ or ""))
        # It builds documentation from the file's place in transformers.
        tree = tree.visit(WithoutDecorator("auto_docstring"))
        body: list[Any] = list(tree.body)
        first = next(
            index for index, each in enumerate(body) if isinstance(each, cst.ClassDef | cst.FunctionDef)
        )
        body[first:first] = [*self._additions.import_lines(), *self._additions.definitions()]
        notice = cst.EmptyLine(comment=cst.Comment(f"# {_HEADER.format(self._module.__name__)}"))
        tree = edit_classes(tree.with_changes(body=body, header=[*tree.header, notice]), self._edits)
        others = self._recipe.model_dump(exclude={"version", "plan_overrides", "encoder"}, exclude_unset=True)
        keys = "".join(f", {key}={as_source(value)}" for key, value in others.items())
        return (
            f"{tree.code}\n\n# For run time: how each module is split, and any further replacement.\n"
            "PLAN_OVERRIDES = [\n"
            + "".join(f"    {as_source(entry)},\n" for entry in entries)
            + f"]\nparallelize, from_pretrained = generated_entry_points(globals(), PLAN_OVERRIDES{keys})\n"
        )
