"""Writes spec/schema.json from the dataclasses that the spec is loaded into."""

import ast
import dataclasses
import inspect
import itertools
import json
import types
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from samebits import spec

FILE = Path(__file__).parents[1] / "spec/schema.json"
_SCALARS: dict[Any, dict[str, Any]] = {
    bool: {"type": "boolean"},
    int: {"type": "integer"},
    float: {"type": "number"},
    str: {"type": "string"},
    spec.F32: {"type": "integer", "minimum": 0, "maximum": 2**32 - 1},
}


def text() -> str:
    named: dict[str, Any] = {}
    kinds = spec.Format, spec.Operation, spec.Arithmetic, spec.WholeModel, spec.ReadOnly
    files = [_of(kind, named) for kind in kinds]
    schema = {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "$comment": "Made from samebits.spec by `python3 run.py generate`.",
        "title": "A file of the samebits spec",
        "anyOf": files,
    }
    lines = (f'  "{name}": {json.dumps(each)}' for name, each in sorted(named.items()))
    return json.dumps(schema, indent=1)[:-2] + ',\n "$defs": {\n' + ",\n".join(lines) + "\n }\n}\n"


def _of(kind: Any, named: dict[str, Any]) -> dict[str, Any]:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        choices = [_of(each, named) for each in arguments if each is not types.NoneType]
        return choices[0] if len(choices) == 1 else {"anyOf": choices}
    if origin is typing.Literal:
        return {"enum": list(arguments)}
    if origin is tuple:
        return {"type": "array", "minItems": 1, "items": _of(arguments[0], named)}
    if origin is Mapping:
        keys, values = (_of(each, named) for each in arguments)
        return {"type": "object", "propertyNames": keys, "additionalProperties": values}
    if kind in _SCALARS:
        return _SCALARS[kind]
    named[kind.__name__] = _object(kind, named)
    return {"$ref": f"#/$defs/{kind.__name__}"}


def _object(kind: Any, named: dict[str, Any]) -> dict[str, Any]:
    hints, fields, notes = typing.get_type_hints(kind), dataclasses.fields(kind), _notes(kind)
    return {
        "type": "object",
        "additionalProperties": False,
        "required": [f.name for f in fields if f.default is f.default_factory],
        "properties": {f.name: _of(hints[f.name], named) | notes.get(f.name, {}) for f in fields},
    }


def _notes(kind: type) -> dict[str, dict[str, str]]:
    """The docstring under each field, for an editor to show."""
    notes = {}
    for owner in reversed(kind.__mro__[:-1]):
        source: Any = ast.parse(inspect.getsource(owner)).body[0]
        for field, after in itertools.pairwise(source.body):
            if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr):
                words = ast.literal_eval(after.value).split()
                notes[ast.unparse(field.target)] = {"description": " ".join(words)}
    return notes


if __name__ == "__main__":
    FILE.write_text(text(), "utf-8")
