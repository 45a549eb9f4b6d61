"""Each operation on plain arrays as `torch.ops.samebits.<name>`, from its signature."""

import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any

import torch

import samebits as sb
from samebits import DeviceError, spec
from samebits.arrays import Extent, dtypes
from samebits.backend import signatures
from samebits.ops.apply import apply
from samebits.torch import eager

_TYPES = {"int": "SymInt", "float": "float", "bool": "bool", "dtype": "ScalarType"}
RUNNERS: dict[str, Callable[..., Any]] = {}
"""What each operator calls, for a caller that can do without its dispatch."""


def register(operation: spec.Operation) -> None:
    # torch leaves out the last arguments where they have their defaults.
    defaults = _defaults(operation)
    names = [*operation.operands, *operation.attributes, "backend"]

    def run(*values: Any, **named: Any) -> Any:
        given = defaults | dict(zip(names, values, strict=False)) | named
        checked = functools.partial(apply, operation.name, **given)
        if operation.mutates:
            return checked()
        tensors = {name: given[name] for name in operation.operands if given[name] is not None}
        attributes = {name: given[name] for name in operation.attributes}
        return eager.run(checked, operation.name, given["backend"], tensors, **attributes)

    def fake(*values: Any) -> Any:
        given = defaults | dict(zip(names, values, strict=False))
        tensors = {name: given[name] for name in operation.operands if given[name] is not None}
        first, *others = tensors.values()
        if any(each.is_meta != first.is_meta for each in others):
            raise DeviceError(f"some operands of {operation.name} are on the meta device")
        operands = {n: Extent(tuple(t.shape), dtypes.name_of(t.dtype)) for n, t in tensors.items()}
        attributes = {
            name: dtypes.name_of(given[name]) if kind.type == "dtype" else given[name]
            for name, kind in operation.attributes.items()
        }
        out = signatures.bind(operation, operands, attributes).results.get("out")
        return out and first.new_empty(out.shape, dtype=getattr(torch, out.dtype))

    RUNNERS[operation.name] = run
    torch.library.custom_op(
        f"samebits::{operation.name}", run, mutates_args=operation.mutates, schema=schema(operation)
    ).register_fake(fake)


def _defaults(operation: spec.Operation) -> dict[str, Any]:
    parameters = inspect.signature(operator.attrgetter(str(operation.function))(sb)).parameters
    own = {n: p.default for n, p in parameters.items() if p.default is not p.empty and n != "out"}
    return {name: None for name, each in operation.operands.items() if each.optional} | own


def schema(operation: spec.Operation) -> str:
    types = {
        name: f"Tensor{f'(a{index}!)' * (name in operation.mutates)}{'?' * operand.optional}"
        for index, (name, operand) in enumerate(operation.operands.items())
    }
    types |= {
        name: _TYPES[kind.type] + "?" * kind.optional for name, kind in operation.attributes.items()
    }
    defaults = {name: f"={value}" for name, value in _defaults(operation).items()}
    arguments = (
        f"{kind} {n}{defaults.get(n, '')}" for n, kind in (types | {"backend": "str?"}).items()
    )
    return f"({', '.join(arguments)}) -> {'Tensor' if operation.results else '()'}"
