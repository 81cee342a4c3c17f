"""A recipe's values as Python expressions. They are built as syntax, so no text of theirs can become code."""

import ast
from typing import Any


def as_expression(value: Any) -> ast.expr:
    if value is None or type(value) in (bool, int, float, str):
        return ast.Constant(value)
    if type(value) in (list, tuple):
        return (ast.List if type(value) is list else ast.Tuple)(list(map(as_expression, value)), ast.Load())
    if type(value) is dict:
        return ast.Dict(list(map(as_expression, value)), list(map(as_expression, value.values())))
    raise TypeError(f"is a {type(value).__name__}, which has no literal")


def as_source(value: Any) -> str:
    return ast.unparse(as_expression(value))
