"""What the generated file gains above its classes: imports, rendered components and builder functions."""

import ast
import importlib
import inspect
import re
import sys
import textwrap
from types import ModuleType
from typing import Any

import libcst as cst

from hyper_parallel.codegen.inline.builders import Builder, NotWritable

_OWN_IMPORTS = ("enter_tp", "generated_entry_points", "note_replacement", "sum_over_tp")


class Additions:
    """`classes` are the components that are written into the file, by the class that they come from."""

    def __init__(self, source: ModuleType) -> None:
        self._source = source
        self._imports = {name: ("hyper_parallel.codegen.runtime", name) for name in _OWN_IMPORTS}
        self._builders: dict[str, str] = {}
        self.classes: dict[type, cst.ClassDef] = {}

    def add(self, builder: Builder, attribute: str) -> str:
        """Returns the name of the function that builds the replacement."""
        imports, component = dict(builder.imports), builder.component
        if builder.target.interface:
            text = self._source_of(component)
            del imports[component.__name__]
            home = sys.modules[component.__module__]
            names = {node.id for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Name)}
            imports |= {
                name: (home.__name__, name) for name in names - {component.__name__} if name in vars(home)
            }
        imports = {name: place for name, place in imports.items() if self._is_needed(name, place)}
        if builder.target.interface and component not in self.classes:
            if self._is_taken(component.__name__):
                raise NotWritable(f"the file has another {component.__name__} already")
            self.classes[component] = cst.ensure_type(cst.parse_statement(text), cst.ClassDef)
        self._imports |= imports
        if builder.call not in self._builders:
            name = f"replace_{re.sub(r'[^0-9A-Za-z_]', '_', attribute)}"
            while self._is_taken(name):
                name += "_"
            self._builders[builder.call] = name
        return self._builders[builder.call]

    def import_lines(self) -> list[cst.BaseStatement]:
        lines = []
        for name, (module, original) in sorted(self._imports.items(), key=lambda each: each[::-1]):
            line = f"from {module} import {original}" if module else f"import {original}"
            lines.append(cst.parse_statement(line + f" as {name}" * (name != original)))
        return list(lines)

    def definitions(self) -> list[cst.BaseStatement]:
        functions = [
            cst.parse_statement(f"def {name}(module):\n    return note_replacement(module, {call})\n")
            for call, name in self._builders.items()
        ]
        gap = [cst.EmptyLine(), cst.EmptyLine()]
        return [each.with_changes(leading_lines=gap) for each in (*self.classes.values(), *functions)]

    def _is_needed(self, name: str, place: tuple[str, str]) -> bool:
        """False where the file has that very object under the name."""
        if not self._is_taken(name):
            return True
        present = _loaded(*self._imports[name]) if name in self._imports else vars(self._source).get(name)
        # What the source defines itself is another object in the generated file.
        if present is not _loaded(*place) or getattr(present, "__module__", None) == self._source.__name__:
            raise NotWritable(f"{name} means something else in the modeling file")
        return False

    def _is_taken(self, name: str) -> bool:
        own = (*self._imports, *self._builders.values(), *(each.__name__ for each in self.classes))
        return name in vars(self._source) or name in own

    @staticmethod
    def _source_of(component: type) -> str:
        try:
            return textwrap.dedent(inspect.getsource(component))
        except (OSError, TypeError):
            raise NotWritable(f"the source of {component.__name__} can't be read") from None


def _loaded(module: str, name: str) -> Any:
    owner = importlib.import_module(module) if module else None
    return (
        getattr(owner, name)
        if hasattr(owner, name)
        else importlib.import_module(f"{module}.{name}".lstrip("."))
    )
