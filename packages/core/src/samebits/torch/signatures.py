"""Each operation on plain arrays as `torch.ops.samebits.<name>`, from its signature."""

from typing import Any

import torch

from samebits import spec
from samebits.arrays import Extent, dtypes
from samebits.backend import signatures
from samebits.ops.apply import apply

_TYPES = {"int": "int", "float": "float", "dtype": "ScalarType"}


def register(operation: spec.Operation) -> None:
    names = [*operation.operands, *operation.attributes]

    def run(*values: Any) -> Any:
        backend = values[-1] if len(values) > len(names) else None
        return apply(operation.name, backend, **dict(zip(names, values, strict=False)))

    def fake(*values: Any) -> Any:
        given = dict(zip(names, values, strict=False))
        tensors = {name: given[name] for name in operation.operands if given[name] is not None}
        operands = {n: Extent(tuple(t.shape), dtypes.name_of(t.dtype)) for n, t in tensors.items()}
        bound = signatures.bind(operation, operands, signatures.check_attributes(operation, given))
        if (out := bound.results.get("out")) is None:
            return None
        return next(iter(tensors.values())).new_empty(out.shape, dtype=getattr(torch, out.dtype))

    torch.library.custom_op(
        f"samebits::{operation.name}", run, mutates_args=operation.mutates, schema=schema(operation)
    ).register_fake(fake)


def schema(operation: spec.Operation) -> str:
    arguments = [
        f"Tensor{f'(a{index}!)' * (name in operation.mutates)}{'?' * operand.optional} {name}"
        for index, (name, operand) in enumerate(operation.operands.items())
    ]
    arguments += [f"{_TYPES[kind.type]} {name}" for name, kind in operation.attributes.items()]
    return (
        f"({', '.join(arguments)}, str? backend=None) -> {'Tensor' if operation.results else '()'}"
    )
