"""The GPU tier: tensors past 2^31 elements, and streams."""

import dataclasses
import functools
from collections.abc import Iterator

from samebits import spec
from samebits.backend import Encoding
from samebits.formats.layout import ceil_div
from samebits_conformance.case import Case, Problem, case
from samebits_conformance.cases import building as b
from samebits_conformance.cases.seeded import operations
from samebits_conformance.source import Source

# Seven rows repeat, so an offset that wraps at a power of two lands on a different row.
_PERIOD = (7, 4096)
_TIMES = 2**31 // (_PERIOD[0] * _PERIOD[1]) + 2
_WIDE_OUTPUT = 4104


def cases(format: spec.Format) -> Iterator[Case]:
    usual = b.default(format)
    for op in operations(format):
        yield case(op, usual, "huge", functools.partial(_huge, op), view="dense")
        for library in ("torch", "cupy"):
            yield case(op, usual, "stream", functools.partial(_stream, op), library=library)
    if format.name == "nf4":
        nested = Encoding.of(format.name, {"nested": True})
        for op in operations(format):
            for library in ("torch", "cupy"):
                yield case(op, nested, "stream", functools.partial(_stream, op), library=library)
        # A repeated tensor's mean is not quite that of its period, so quantize has no such case.
        for op in ("dequantize", "matmul"):
            yield case(op, nested, "huge", functools.partial(_huge, op), view="dense")
    if format.name in ("nf4", "int8_rowwise", "int8_tensorwise"):
        yield case(
            "quantize", usual, "huge", functools.partial(_huge, "quantize"), view="transposed"
        )
    if format.name in ("nf4", "int8_rowwise"):
        yield case("matmul", usual, "huge", _huge_batch, features=_WIDE_OUTPUT)


def _small(source: Source, encoding: Encoding, operation: str, shape: tuple[int, int]) -> Problem:
    if operation == "quantize":
        return Problem("quantize", x=source.floats(shape, "float16"), encoding=encoding)
    w = b.random_tensor(source, encoding, shape)
    if operation == "matmul":
        return Problem("matmul", x=source.floats((1, shape[1])), w=w, prepared=True)
    return Problem(operation, w=w, dtype="float16" if operation == "dequantize" else None)


def _huge(operation: str, source: Source, encoding: Encoding, view: str) -> Problem:
    # A period holds whole 2-D blocks, and whole outer blocks.
    taller = 4 if encoding.nested else encoding.format.blocks.rows
    problem = _small(source, encoding, operation, (taller * _PERIOD[0], _PERIOD[1]))
    return dataclasses.replace(
        problem, repeat=("x" if problem.w is None else "w", ceil_div(_TIMES, taller)), view=view
    )


def _huge_batch(source: Source, encoding: Encoding, features: int) -> Problem:
    """The output is past 2^31 elements."""
    x = source.floats((_PERIOD[0], 64), "bfloat16")
    w = b.random_tensor(source, encoding, (features, 64))
    return Problem("matmul", x=x, w=w, repeat=("x", _TIMES))


def _stream(operation: str, source: Source, encoding: Encoding, library: str) -> Problem:
    return dataclasses.replace(_small(source, encoding, operation, (48, 512)), graph=library)
