"""Cases of nested scales, for every operation."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from samebits import spec
from samebits.arrays import HostArray, Shape
from samebits.backend import Encoding
from samebits_conformance.case import Case, Problem, case
from samebits_conformance.cases import building as b
from samebits_conformance.cases import matmul, prepare
from samebits_conformance.source import Source, cast

# The last nearly cancels a nested scale at its floor, which leaves a subnormal.
_OFFSETS = ("0", "-1", "3e38", "inf", "-2.4651906e-32")


def cases(format: spec.Format) -> Iterator[Case]:
    if format.nesting is None:
        return
    outer = format.nesting.block_size
    usual, small, large = (
        Encoding.of(format.name, {"block_size": size, "nested": True}) for size in (None, 32, 256)
    )

    def random(op: str, encoding: Encoding, family: str, shape: Shape, **how: str) -> Case:
        how = {"dtype": "float32"} | how
        return case(op, encoding, family, partial(_random, op), shape=shape, **how)

    # In the first, an outer block ends within a row. In the second, blocks cross rows too.
    shapes = ((110, 320), (181, 109))
    for i, encoding in enumerate((usual, small, large)):
        for shape in shapes:
            for op in ("quantize", "dequantize"):
                yield random(op, encoding, "tail", shape, dtype=b.dtype_in_turn(i))
    for view in ("transposed", "offset"):
        for op in ("quantize", "dequantize", "prepare", "matmul"):
            yield random(op, usual, "strides", (3, 46), dtype="bfloat16", view=view)
    for op in ("quantize", "dequantize", "prepare", "matmul"):
        yield random(op, usual, "empty", (3, 0))

    # Either side of an outer block, and of what a kernel is likely to add at once.
    for blocks in (1, outer - 1, outer, outer + 1, 4097, 9000):
        yield case("quantize", small, "mean", _mean, blocks=blocks, kind="ordinary")
    for kind in ("some_nan", "all_nan", "overflow", "tiny", "zero", "equal"):
        yield case("quantize", small, "mean", _mean, blocks=3 * outer + 5, kind=kind)
    for offset in _OFFSETS:
        for op in ("dequantize", "matmul"):
            yield case(op, small, "scales", partial(_scales, op), offset=offset)

    for shape in shapes:
        yield random("prepare", usual, "tail", shape)
        yield random("matmul", usual, "shape", shape)
    for encoding, shape in ((small, (70, 288)), (large, (87, 768))):
        yield random("matmul", encoding, "widths", shape)
    yield case("prepare", small, "size", prepare.within_size, shape=(576, 576))
    # The matrices of the second stack share an outer block.
    for n in (outer // 4, 5):
        yield case("matmul", small, "stacks", matmul.stack, x=(2, 1), w=(2, n), k=128, bias=(2, n))
        yield random("prepare", small, "stacks", (2, n, 128))


def _random(
    op: str, source: Source, encoding: Encoding, shape: Shape, dtype: str, view: str = "dense"
) -> Problem:
    if op == "quantize":
        return Problem("quantize", x=source.floats(shape, dtype), encoding=encoding, view=view)
    w = b.random_tensor(source, encoding, shape)
    if op == "matmul":
        return Problem(
            "matmul", x=source.floats((3, shape[-1]), dtype), w=w, view=view, prepared=True
        )
    if op == "prepare":
        return Problem("prepare", w=w, view=view)
    return Problem("dequantize", w=w, dtype=dtype, view=view)


def _mean(source: Source, encoding: Encoding, blocks: int, kind: str) -> Problem:
    """Each block holds its amax and zeros."""
    amax, floor = source.scales((blocks,), "float32"), spec.load().arithmetic.block_floor
    number = np.arange(blocks)
    kinds: dict[str, HostArray] = {
        "ordinary": amax,
        "some_nan": np.where((number == 300) | (number == blocks - 1), np.inf, amax),
        "all_nan": np.where(number % 256 == 0, np.nan, amax),
        "overflow": amax * np.float32(2.0**126),
        "tiny": np.where(number % 2 == 0, np.float32(1.5 * floor), 0),
        "zero": 0 * amax,
        "equal": 0 * amax + 3,
    }
    x = np.pad(kinds[kind][:, None], ((0, 0), (0, b.block_of(encoding) - 1)))
    return Problem("quantize", x=cast(x, "float32"), encoding=encoding)


def _scales(op: str, source: Source, encoding: Encoding, offset: str) -> Problem:
    """Each outer block has a special scale, and every code."""
    nested = encoding.nested
    assert nested is not None
    floor, factor_floor = nested.scale_floor, spec.load().matmul.factor_floor
    special = cast([*b.around(floor)[:2], 200 * factor_floor, 1, -3e38, np.inf], "float32")
    elems = b.block_of(encoding) * b.block_of(nested)
    w = b.random_tensor(
        source,
        encoding,
        (len(special) * elems // 256, 256),
        scale=np.arange(nested.largest_code + 1),
        nested_scale=special,
        nested_offset=cast(float(offset), "float32"),
    )
    if op == "matmul":
        return Problem("matmul", x=source.floats((1, 256)), w=w)
    return Problem("dequantize", w=w, dtype="float32")
