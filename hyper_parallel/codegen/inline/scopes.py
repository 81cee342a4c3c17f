"""What the names in a function stand for, read from its source."""

import ast
import inspect
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.util import resolve_name
from typing import Any

Function = ast.FunctionDef | ast.Lambda
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)


@dataclass(frozen=True)
class Origin:
    """`module` followed by `attributes`."""

    module: str
    attributes: tuple[str, ...] = ()

    def loaded(self) -> Any:
        """The object, if it has been imported already. No `__getattr__` runs, so nothing is imported now."""
        found: Any = sys.modules.get(self.module)
        for name in self.attributes:
            found = None if found is None else inspect.getattr_static(found, name, None)
        return found


@dataclass(frozen=True)
class Source:
    """A function, and the functions around it from the inside out."""

    function: Function
    enclosing: tuple[ast.AST, ...]
    tree: ast.Module
    namespace: dict[str, Any]

    def returned(self) -> list[ast.expr | None]:
        if isinstance(self.function, ast.Lambda):
            return [self.function.body]
        return [node.value for node in _own_nodes(self.function) if isinstance(node, ast.Return)]

    def is_parameter(self, node: ast.expr) -> bool:
        """False for one that the function assigns anew."""
        bindings = _bindings(self.function, node.id) if isinstance(node, ast.Name) else []
        return len(bindings) == 1 and isinstance(bindings[0], ast.arg)

    def assigned(self, node: ast.expr | None) -> ast.expr | None:
        """Follows a local variable that is set once, before this use."""
        if isinstance(node, ast.Name):
            bindings = _bindings(self.function, node.id)
            for statement in _own_nodes(self.function):
                if not isinstance(statement, ast.Assign | ast.AnnAssign):
                    continue
                is_before = (statement.end_lineno, statement.end_col_offset) <= (node.lineno, node.col_offset)
                if is_before and any(bindings == [target] for target in _targets(statement)):
                    return self.assigned(statement.value)
        return node

    def origin(self, node: ast.expr | None) -> Origin | None:
        """None for what can't be imported, such as a parameter or a local class."""
        node = self.assigned(node)
        if isinstance(node, ast.Attribute):
            owner = self.origin(node.value)
            return owner and Origin(owner.module, (*owner.attributes, node.attr))
        if not isinstance(node, ast.Name):
            return None
        for scope in (self.function, *self.enclosing):
            if bindings := _bindings(scope, node.id):
                origins = {self._imported(binding, node.id) for binding in bindings}
                return origins.pop() if len(origins) == 1 else None
        origins = {self._imported(binding, node.id) for binding in _bindings(self.tree, node.id)}
        if len(origins) == 1 and None not in origins:
            return origins.pop()
        return Origin(self.namespace["__name__"], (node.id,)) if node.id in self.namespace else None

    def _imported(self, binding: ast.AST, name: str) -> Origin | None:
        if not isinstance(binding, ast.Import | ast.ImportFrom):
            return None
        alias = next(alias for alias in binding.names if _bound_name(alias) == name)
        if isinstance(binding, ast.Import):
            return Origin(alias.name if alias.asname else name)
        try:
            module = resolve_name(
                "." * binding.level + (binding.module or ""), self.namespace.get("__package__")
            )
        except ImportError:
            return None
        return Origin(module, (alias.name,))


def source_of(factory: Callable[..., Any]) -> Source | None:
    function = inspect.unwrap(factory)
    if not inspect.isfunction(function):
        return None
    try:
        tree = ast.parse("".join(inspect.findsource(function)[0]))
    except (OSError, SyntaxError):
        return None
    code = function.__code__
    found = [
        Source(node, enclosing, tree, function.__globals__)
        for node, enclosing in _functions(tree, ())
        if getattr(node, "name", "<lambda>") == code.co_name
        and min(each.lineno for each in (node, *getattr(node, "decorator_list", ()))) == code.co_firstlineno
    ]
    return found[0] if len(found) == 1 else None


def _functions(
    scope: ast.AST, enclosing: tuple[ast.AST, ...]
) -> Iterator[tuple[Function, tuple[ast.AST, ...]]]:
    for node in _own_nodes(scope):
        if isinstance(node, Function):
            yield node, enclosing
        if isinstance(node, _SCOPES):  # a class's names don't reach into its methods
            yield from _functions(node, enclosing if isinstance(node, ast.ClassDef) else (node, *enclosing))


def _own_nodes(scope: ast.AST) -> Iterator[ast.AST]:
    for node in ast.iter_child_nodes(scope):
        yield node
        if not isinstance(node, _SCOPES):
            yield from _own_nodes(node)


def _bindings(scope: ast.AST, name: str) -> list[ast.AST]:
    return [node for node in _own_nodes(scope) if name in _names_bound_by(node)]


def _names_bound_by(node: ast.AST) -> list[str]:
    match node:
        case ast.Import(names=aliases) | ast.ImportFrom(names=aliases):
            return list(map(_bound_name, aliases))
        case ast.Name(id=name, ctx=ast.Store()) | ast.arg(arg=name):
            return [name]
        case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.ClassDef(name=name):
            return [name]
    return []


def _bound_name(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def _targets(statement: ast.Assign | ast.AnnAssign) -> list[ast.expr]:
    return statement.targets if isinstance(statement, ast.Assign) else [statement.target]
