"""Changes to a modeling file, each of which leaves the rest of its text as it is."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.util import resolve_name

import libcst as cst
import libcst.matchers as m
from libcst.helpers import get_full_name_for_node

from hyper_parallel.codegen.literals import as_source


@dataclass
class ClassEdits:
    """By attribute: the function that `replaced` it, and `notes` on its call.

    `summed` is the linear that ends the class's split work, and `inputs` are what its `forward` takes.
    """

    replaced: dict[str, str] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)
    summed: str | None = None
    inputs: Sequence[str] = ()


class AbsoluteImports(cst.CSTTransformer):
    def __init__(self, package: str) -> None:
        self._package = package

    def leave_ImportFrom(self, original_node: cst.ImportFrom, updated_node: cst.ImportFrom) -> cst.ImportFrom:
        if not updated_node.relative:
            return updated_node
        name = "." * len(updated_node.relative) + (get_full_name_for_node(updated_node.module or "") or "")
        return updated_node.with_changes(
            relative=[], module=cst.parse_expression(resolve_name(name, self._package))
        )


class WithoutDecorator(cst.CSTTransformer):
    def __init__(self, name: str) -> None:
        self._name = name

    def leave_Decorator(
        self, original_node: cst.Decorator, updated_node: cst.Decorator
    ) -> cst.Decorator | cst.RemovalSentinel:
        return cst.RemoveFromParent() if get_full_name_for_node(updated_node) == self._name else updated_node


def own_attribute(name: str) -> m.Attribute:
    return m.Attribute(value=m.Name("self"), attr=m.Name(name))


def method_of(definition: cst.ClassDef, name: str) -> cst.FunctionDef | None:
    found = (each for each in definition.body.body if isinstance(each, cst.FunctionDef))
    return next((each for each in found if each.name.value == name), None)


def assignments_in(definition: cst.ClassDef, attribute: str) -> int:
    """How often `__init__` sets it."""
    return len(m.findall(method_of(definition, "__init__") or cst.Pass(), _assignment(attribute)))


def only_calls(definition: cst.ClassDef, attribute: str) -> bool:
    """Whether `forward` calls it on one input, and nothing but `__init__` mentions it otherwise."""
    calls = m.findall(method_of(definition, "forward") or cst.Pass(), _call(attribute))
    mentions, in_init = (
        len(m.findall(scope or cst.Pass(), own_attribute(attribute)))
        for scope in (definition, method_of(definition, "__init__"))
    )
    return bool(calls) and len(calls) == mentions - in_init


def edit_classes(tree: cst.Module, edits: Mapping[str, ClassEdits]) -> cst.Module:
    return tree.with_changes(
        body=[
            _edited(each, edits[each.name.value])
            if isinstance(each, cst.ClassDef) and each.name.value in edits
            else each
            for each in tree.body
        ]
    )


def _edited(definition: cst.ClassDef, edits: ClassEdits) -> cst.ClassDef:
    members = list(definition.body.body)
    for index, member in enumerate(members):
        if member is method_of(definition, "__init__"):
            members[index] = _with_replacements(member, edits.replaced)
        elif member is method_of(definition, "forward"):
            members[index] = _with_boundaries(member, edits)
    if edits.summed:
        marks = ["enters_tp = True", f"sums_over_tp = {as_source((edits.summed,))}"]
        first = next(index for index, each in enumerate(members) if isinstance(each, cst.FunctionDef))
        members[first] = members[first].with_changes(leading_lines=[cst.EmptyLine(indent=False)])
        members[first:first] = map(cst.parse_statement, marks)
    return definition.with_changes(body=definition.body.with_changes(body=members))


def _with_replacements(init: cst.FunctionDef, replaced: Mapping[str, str]) -> cst.FunctionDef:
    for attribute, builder in replaced.items():
        for found in m.findall(init, _assignment(attribute)):
            assert isinstance(found, cst.Assign)
            init = cst.ensure_type(
                init.deep_replace(found.value, cst.Call(cst.Name(builder), [cst.Arg(found.value)])),
                cst.FunctionDef,
            )
    return init


def _with_boundaries(forward: cst.FunctionDef, edits: ClassEdits) -> cst.FunctionDef:
    forward = cst.ensure_type(forward.visit(_Boundaries(edits)), cst.FunctionDef)
    if not edits.summed:
        return forward
    names, body = ", ".join(edits.inputs), list(forward.body.body)
    after_the_docstring = forward.get_docstring() is not None
    body.insert(after_the_docstring, cst.parse_statement(f"{names} = enter_tp(self, {names})"))
    return forward.with_changes(body=forward.body.with_changes(body=body))


class _Boundaries(cst.CSTTransformer):
    def __init__(self, edits: ClassEdits) -> None:
        self._edits = edits

    def leave_Call(self, original_node: cst.Call, updated_node: cst.Call) -> cst.Call:
        if self._edits.summed and m.matches(updated_node, _call(self._edits.summed)):
            return cst.Call(
                cst.Name("sum_over_tp"), [cst.Arg(updated_node.func), cst.Arg(updated_node.args[0].value)]
            )
        return updated_node

    def leave_SimpleStatementLine(
        self, original_node: cst.SimpleStatementLine, updated_node: cst.SimpleStatementLine
    ) -> cst.SimpleStatementLine:
        notes = [
            cst.EmptyLine(comment=cst.Comment(f"# {note}"))
            for attribute, note in self._edits.notes.items()
            if m.findall(original_node, m.Call(func=own_attribute(attribute)))
        ]
        return updated_node.with_changes(leading_lines=[*updated_node.leading_lines, *notes])


def _assignment(attribute: str) -> m.Assign:
    return m.Assign(targets=[m.AssignTarget(own_attribute(attribute))], value=m.Call())


def _call(attribute: str) -> m.Call:
    return m.Call(func=own_attribute(attribute), args=[m.Arg(keyword=None, star="")])
