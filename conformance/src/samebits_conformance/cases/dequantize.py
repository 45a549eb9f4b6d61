"""Cases of dequantize."""

from collections.abc import Iterator

import numpy as np

from samebits import spec
from samebits.arrays import Shape, dtypes
from samebits.backend import Encoding
from samebits_conformance import views
from samebits_conformance.case import Case, Problem, case
from samebits_conformance.cases import building as b
from samebits_conformance.cases.quantize import SHAPES_OF_2D_BLOCKS, TILE_EDGES
from samebits_conformance.source import Source


def cases(format: spec.Format) -> Iterator[Case]:
    usual, op = b.default(format), "dequantize"
    block = b.block_of(usual)
    for i, encoding in enumerate(b.decodings(format)):
        size, turn = b.block_of(encoding), b.dtype_in_turn(i)
        for dtype in dtypes.FLOATS if encoding is usual else [turn]:
            yield case(op, encoding, "codes", _codes, dtype=dtype)
            if size <= 256:
                for pick in range(4) if format.blocks.size == "tensor" else [0]:
                    yield case(op, encoding, "scales", _scales, dtype=dtype, draw=pick)
        for columns in b.widths(encoding, (1, size - 1, 3 * size + 8)):
            yield case(op, encoding, "tail", _random, shape=(3, columns), dtype=turn)
        for order in ("ascending", "shuffled", "unequal") if "group" in format.fields else ():
            shape = (5, 3 * size + 7)
            yield case(op, encoding, "groups", _groups, shape=shape, dtype=turn, order=order)
    for columns in b.widths(usual, TILE_EDGES):
        yield case(op, usual, "tail", _random, shape=(17, columns), dtype="float16")
    yield case(op, usual, "tail", _random, shape=(1000, b.width(usual, 1000)), dtype="bfloat16")
    yield case(op, usual, "tail", _random, shape=(2, 3, b.width(usual, 70)), dtype="float32")
    for bands in SHAPES_OF_2D_BLOCKS if format.blocks.rows > 1 else ():
        yield case(op, usual, "bands", _random, shape=bands, dtype="bfloat16")
    for view in views.STRIDED[:-1]:
        shape = (3, b.width(usual, 46))
        yield case(op, usual, "strides", _random, shape=shape, dtype="bfloat16", view=view)
    for shape in ((0, block), (3, 0)):
        yield case(op, usual, "empty", _random, shape=shape, dtype="float16")


def _random(
    source: Source, encoding: Encoding, shape: Shape, dtype: str, view: str = "dense"
) -> Problem:
    return Problem("dequantize", w=b.random_tensor(source, encoding, shape), dtype=dtype, view=view)


def _codes(source: Source, encoding: Encoding, dtype: str) -> Problem:
    """Every code. The odd period takes each through every position of a byte and a block."""
    codes = np.append(source.permutation(encoding.largest_code + 1), 0)
    w = b.random_tensor(source, encoding, (17, max(b.block_of(encoding), 256)), code=codes)
    return Problem("dequantize", w=w, dtype=dtype)


def _scales(source: Source, encoding: Encoding, dtype: str, draw: int) -> Problem:
    """Special and arbitrary bit patterns in each float field."""
    patterns = {}
    for name, special in b.special_scales(encoding).items():
        values = np.concatenate([special, source.bits((72,), encoding.fields[name].dtype)])
        patterns[name] = values[source.permutation(len(values))]
    rows = 3 if encoding.format.blocks.size == "tensor" else len(patterns["scale"])
    shape = b.rows_as_blocks(encoding, (rows, b.block_of(encoding)))
    w = b.random_tensor(source, encoding, shape, **patterns)
    return Problem("dequantize", w=w, dtype=dtype)


def _groups(source: Source, encoding: Encoding, shape: Shape, dtype: str, order: str) -> Problem:
    return Problem("dequantize", w=b.grouped(source, encoding, shape, order), dtype=dtype)
