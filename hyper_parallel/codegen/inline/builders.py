"""Turns a recipe's factory into a function of the generated file, with the recipe's values written in."""

import ast
import builtins
import copy
import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from hyper_parallel.codegen.inline.recognition import ReplacementTarget, replacement_target
from hyper_parallel.codegen.inline.scopes import Source, source_of
from hyper_parallel.codegen.literals import as_expression
from hyper_parallel.distributed.common.replacement import GIVEN


class NotWritable(Exception):
    """Says why a replacement stays for run time."""


@dataclass(frozen=True)
class Builder:
    """`call` makes the replacement from the name `module`. `imports` says where its other names are."""

    target: ReplacementTarget
    call: str
    imports: Mapping[str, tuple[str, str]]

    @property
    def component(self) -> Any:
        return getattr(sys.modules[self.target.module], self.target.component)


def builder_of(factory: Callable[..., Any], arguments: Mapping[str, Any]) -> Builder:
    source, target = source_of(factory), replacement_target(factory)
    if source is None or target is None:
        raise NotWritable("its source can't be read, or it doesn't return one direct call of a class")
    if inspect.unwrap(factory) is not factory or len(getattr(source.function, "decorator_list", ())) > 1:
        raise NotWritable("a further decorator may change what it does")
    _require_only_the_call(source)
    defaults = {
        name: each.default
        for name, each in inspect.signature(factory).parameters.items()
        if each.default is not each.empty
    }
    writer = _Writer(source, defaults | dict(arguments))
    call = source.assigned(source.returned()[0])
    assert isinstance(call, ast.Call)
    written = writer.visit(copy.deepcopy(ast.Call(ast.Constant(None), call.args, call.keywords)))
    written.func = ast.Name(target.component)
    if target.module == "__main__" or not hasattr(sys.modules.get(target.module), target.component):
        raise NotWritable(f"{target.component} is in no module that has been imported by name")
    return Builder(
        target, ast.unparse(written), writer.imports | {target.component: (target.module, target.component)}
    )


def _require_only_the_call(source: Source) -> None:
    """Any other statement, such as one that copies a weight, would be lost."""
    body = source.function.body if isinstance(source.function, ast.FunctionDef) else []
    used = [node.id for node in ast.walk(source.function) if isinstance(node, ast.Name)]
    for statement in body[:-1]:
        match statement:
            case ast.Import() | ast.ImportFrom() | ast.Expr(value=ast.Constant()):
                continue
            case ast.Assign(targets=[ast.Name(id=name)]) if used.count(name) == 2:  # set once and used once
                continue
        raise NotWritable(f"it does more than call a class, in line {statement.lineno}")


class _Writer(ast.NodeTransformer):
    def __init__(self, source: Source, values: Mapping[str, Any]) -> None:
        self._source, self._values = source, values
        self.imports: dict[str, tuple[str, str]] = {}

    def visit_Name(self, node: ast.Name) -> ast.expr:
        source = self._source
        if source.is_parameter(node):
            return self._parameter(node)
        if (value := source.assigned(node)) is not node:
            assert value is not None
            return self.visit(copy.deepcopy(value))
        if (origin := source.origin(node)) is None:
            is_own = any(node.id in _names_in(scope) for scope in (source.function, *source.enclosing))
            if hasattr(builtins, node.id) and not is_own:
                return node
            raise NotWritable(f"{node.id} can't be imported")
        if origin.module == "__main__":
            raise NotWritable(f"{node.id} is defined in the main program")
        *owners, name = (*origin.module.split("."), *origin.attributes)
        self.imports[node.id] = (".".join(owners), name)
        return node

    def _parameter(self, node: ast.Name) -> ast.expr:
        if node.id == "module":
            return node
        if node.id in GIVEN or node.id not in self._values:
            raise NotWritable(f"it reads {node.id}, which is known only at run time")
        try:
            return as_expression(self._values[node.id])
        except TypeError as error:
            raise NotWritable(f"the default of {node.id} {error}") from None


def _names_in(scope: ast.AST) -> set[str]:
    stored = {
        node.id for node in ast.walk(scope) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
    }
    return stored | {node.arg for node in ast.walk(scope) if isinstance(node, ast.arg)}
