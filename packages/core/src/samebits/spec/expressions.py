"""The integer expressions of a signature, such as `ceil_div(count * bits, 8)`, in Python."""

import ast
import functools
import math
from collections.abc import Mapping
from types import CodeType
from typing import Any

_FUNCTIONS = {
    "ceil_div": lambda numerator, denominator: -(-numerator // denominator),
    "size": lambda operand: math.prod(operand.shape),
    "len": len,
}


@functools.cache
def _compiled(text: str) -> CodeType:
    return compile(text, "the spec", "eval")


def evaluate(expression: str | int, values: Mapping[str, Any]) -> Any:
    return eval(_compiled(str(expression)), {"__builtins__": _FUNCTIONS, **values})


def as_expression(message: str) -> str:
    """The expression of a text that has expressions in braces."""
    return f"f{message!r}"


def names(expression: str | int) -> set[str]:
    """The values that it needs. It raises SyntaxError for an attribute, subscript or lambda."""
    nodes = list(ast.walk(ast.parse(str(expression), mode="eval")))
    if any(isinstance(node, ast.Attribute | ast.Lambda | ast.Subscript) for node in nodes):
        raise SyntaxError("only arithmetic is allowed")
    return {node.id for node in nodes if isinstance(node, ast.Name)} - _FUNCTIONS.keys()
