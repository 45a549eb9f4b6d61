"""Holds a call to its operation's signature, and works out the extents of its results."""

import dataclasses
import math
import operator
import struct
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from samebits import spec
from samebits.arrays import Extent, dtypes
from samebits.errors import ArgumentError, DTypeError, ShapeError
from samebits.formats.layout import Layout
from samebits.spec import expressions
from samebits.spec.operation import LEADING, Attribute, Operand, Operation, Result

Described: TypeAlias = Extent | Layout
"""An operand without its values: an array, or a quantized tensor."""


class Bound(NamedTuple):
    sizes: dict[str, Any]
    results: dict[str, Any]


def check_attributes(operation: Operation, given: Mapping[str, Any]) -> dict[str, Any]:
    """Checks the attributes of a call, and returns them as plain Python values."""
    return {
        name: _attribute(name, kind, given[name]) for name, kind in operation.attributes.items()
    }


def _attribute(name: str, kind: Attribute, value: Any) -> Any:
    if value is None and kind.optional:
        return None
    if kind.type == "bool":
        if not isinstance(value, bool | np.bool_):
            raise ArgumentError(f"{name} is {value!r}; expected {expected(kind)}")
        return bool(value)
    if kind.type == "dtype":
        value = dtypes.float_name(value, name)
        if kind.choices and value not in kind.choices:
            raise DTypeError(f"{name} is {value}; expected {_either(kind.choices)}")
    if kind.type not in ("int", "float"):
        return value
    try:
        if kind.type == "float" and not isinstance(value, str | bytes):
            number: Any = float(value)
        else:
            number = operator.index(value)
        low, high = (number if end is None else end for end in (kind.least, kind.most))
        if low <= number <= high and number in (kind.choices or [number]):
            return _as_f32(number) if kind.type == "float" else number
    except (TypeError, ValueError, OverflowError, RuntimeError):
        pass
    raise ArgumentError(f"{name} is {value!r}; expected {expected(kind)}")


def _as_f32(number: float) -> float:
    """arithmetic.subnormals."""
    (rounded,) = struct.unpack("f", struct.pack("f", number))
    return 0.0 if abs(rounded) < 2.0**-126 else rounded


def expected(kind: Attribute) -> str:
    """The values that an attribute takes, in words."""
    if kind.optional:
        return f"{expected(dataclasses.replace(kind, optional=False))}, or None"
    if kind.type == "bool":
        return "True or False"
    if kind.choices or kind.type == "dtype":
        return _either(kind.choices or dtypes.FLOATS)
    noun = {"int": "an integer", "float": "a number"}.get(kind.type, f"a {kind.type}")
    if kind.most is not None:
        return f"{noun} from {kind.least} to {kind.most}"
    return noun if kind.least is None else f"{noun} of at least {kind.least}"


def _either(choices: tuple[Any, ...]) -> str:
    return " or ".join(map(str, choices))


def bind(
    operation: Operation, operands: Mapping[str, Described], attributes: Mapping[str, Any]
) -> Bound:
    """Checks the operands, and finds the sizes and results. Sizes may be torch's symbolic ones."""
    sizes: dict[str, Any] = {}
    for name, operand in operation.operands.items():
        if (given := operands.get(name)) is not None:
            if isinstance(given, Extent):
                allowed = allowed_dtypes(operand, {**operands, **attributes})
                if given.dtype not in allowed:
                    raise DTypeError(f"{name} is {given.dtype}; expected {_either(allowed)}")
            _match(name, operand, tuple(given.shape), sizes)
    values = {**vars(spec.load().constants(operation.name)), **operands, **attributes, **sizes}
    for each in operation.requires:
        if not expressions.evaluate(each.test, values):
            raise ShapeError(
                expressions.evaluate(expressions.as_expression(each.otherwise), values)
            )
    return Bound(sizes, {name: _result(each, values) for name, each in operation.results.items()})


def allowed_dtypes(operand: Result, named: Mapping[str, Any]) -> tuple[str, ...]:
    if not isinstance(operand.dtype, str):
        return operand.dtype
    if operand.dtype == "floats":
        return dtypes.FLOATS
    source = named.get(operand.dtype, operand.dtype)
    return (getattr(source, "dtype", source),)


def _match(name: str, operand: Operand, shape: tuple[int, ...], sizes: dict[str, Any]) -> None:
    """Gives each name its size the first time that it stands, and compares it afterwards."""
    given = shape or (1,) * operand.scalar
    named = [size for size in operand.shape if size != LEADING]
    leading = len(given) - len(named)
    if leading == 0 or (leading > 0 and LEADING in operand.shape):
        pairs = [*zip(named, given[leading:], strict=True)]
        found: list[tuple[Any, Any]] = [*pairs, (LEADING, given[:leading])]
        fits = (
            size == (key if isinstance(key, int) else sizes.get(key, size))
            for key, size in found
            if key in operand.shape
        )
        if all(fits):
            sizes |= {key: size for key, size in found if key in operand.shape and key == str(key)}
            return
    wanted = [sizes.get(str(size), size) for size in named]
    if LEADING in operand.shape and LEADING not in sizes:
        raise ShapeError(f"{name} has shape {shape}; expected it to end in {_joined(wanted)}")
    wanted = [*sizes[LEADING], *wanted] if LEADING in operand.shape else wanted
    raise ShapeError(
        f"{name} has shape {shape}; expected ({_joined(wanted)}{',' * (len(wanted) == 1)})"
    )


def _joined(sizes: list[Any]) -> str:
    return ", ".join(map(str, sizes))


def _result(result: Result, values: Mapping[str, Any]) -> Described:
    leading = values[LEADING] if LEADING in result.shape else ()
    shape = (*leading, *(expressions.evaluate(s, values) for s in result.shape if s != LEADING))
    if "array" in result.forms:
        # Symbolic sizes are left alone, since a comparison would tie a graph to its outcome.
        count = math.prod(size for size in shape if isinstance(size, int))
        if count >> spec.load().arithmetic.elems_limit_log2:
            raise ShapeError(f"the result would have shape {shape}, which is too large")
        return Extent(shape, allowed_dtypes(result, values)[0])
    return Layout.of(values.get("format") or values["w"].encoding, shape)


def check_limits(
    op: str, operands: Mapping[str, Any], sizes: Mapping[str, Any], backend: type
) -> None:
    """A backend has the limits of each class that it extends."""
    names = [vars(each)["name"] for each in backend.__mro__ if "name" in vars(each)]
    loaded = spec.load()
    operation = loaded.operations[op]
    for limit in loaded.limits(operation.name):
        format = operands["w"].encoding.format if limit.sum else None
        if (limit.backends and not {*names} & {*limit.backends}) or (
            format and format.matmul.sum != limit.sum
        ):
            continue
        most = expressions.evaluate(limit.most, vars(loaded.constants(operation.name)))
        if sizes.get(limit.size, 0) > most:
            owner = next(
                name for name, each in operation.operands.items() if limit.size in each.shape
            )
            scope = f"backend {names[0]}" if limit.backends else operation.name
            who = format.name if format else scope
            raise ShapeError(
                f"{owner} has {limit.size} = {sizes[limit.size]}; {who} allows at most {most}, "
                f"since {limit.reason}"
            )
