"""Cases of matmul. A shape is M x N x K."""

import itertools
from collections.abc import Iterator

import numpy as np

import samebits as sb
from samebits import spec
from samebits.arrays import Shape, dtypes
from samebits.backend import Cut, Encoding
from samebits.ops import cutting
from samebits_conformance import views
from samebits_conformance.case import Case, Problem, case
from samebits_conformance.cases import building as b
from samebits_conformance.source import Source, cast

# Widths of real models that are no multiple of a unit, nor of most blocks.
AWKWARD_WIDTHS = (576, 4304, 10944)


def cases(format: spec.Format) -> Iterator[Case]:
    if format.matmul is None:
        return
    usual, op = b.default(format), "matmul"
    unit, slices = spec.load().matmul.unit_elems, spec.load().matmul.slices

    sizes: Shape

    def shape(m: int, n: int, k: int) -> Shape:
        return m, n, b.width(usual, k)

    for encoding in b.decodings(format):
        size = b.block_of(encoding)
        # Whole blocks and ragged ones, in f32, which hides no rounding.
        for k in b.widths(encoding, [2 * size] * (size <= 2 * unit) + [min(size, unit) + 45]):
            yield case(op, encoding, "shape", _random, shape=(3, 19, k), dtype="float32")
        if size > 2 * unit:
            yield case(op, encoding, "widths", _random, shape=(1, 3, 2 * size), dtype="float32")
        elif encoding is not usual and size <= b.block_of(encoding.activation):
            sizes = (1, 7, (slices + 1) * unit - size)
            yield case(op, encoding, "widths", _random, shape=sizes, dtype="float32")
        for order in ("ascending", "shuffled") if "group" in format.fields else ():
            yield case(op, encoding, "groups", _groups, shape=(3, 5, 2 * size + 7), order=order)
    # Past the edges of tiles of 16 to 256 tokens and features.
    for i, sizes in enumerate((shape(1, 1, 1), shape(17, 65, 96), shape(65, 130, 128))):
        dtype = b.dtype_in_turn(i)
        yield case(op, usual, "shape", _random, shape=sizes, dtype=dtype, bias=dtype)
    yield case(op, usual, "edges", _random, shape=shape(129, 257, 64), dtype="bfloat16")
    for dtype, bias in zip(dtypes.FLOATS, dtypes.FLOATS[::-1], strict=True):
        yield case(op, usual, "dtypes", _mixed, shape=shape(2, 5, 64), dtype=dtype, bias=bias)

    # Fewer units than slices, and one more, so that slices are empty, then unequal.
    for units in (3, slices + 1):
        sizes = shape(2, 7, units * unit - 64)
        yield case(op, usual, "slices", _random, shape=sizes, dtype="float32", bias="float32")
    if format.matmul.sum == "blocks":
        # Unequal slices with a short last one, where the columns alone would be cut elsewhere.
        sizes = shape(3, 19, 19 * unit - b.block_of(usual) % unit)
        yield case(op, usual, "slice_sums", _slice_sums, shape=sizes, slices=(5, slices))
        # An empty slice before and between others, past the edges of tiles, and with a NaN.
        yield case(op, usual, "slice_sums", _slice_sums, shape=(35, 70, 5 * unit), slices=(2, 7))
        yield case(op, usual, "slice_sums", _slice_sums, shape=(3, 5, unit), slices=(0, 2))
    for k in AWKWARD_WIDTHS:
        if b.width(usual, k) == k:
            yield case(op, usual, "widths", _random, shape=(1, 3, k), dtype="float32")
    for m in (2, 17, 257):
        yield case(op, usual, "batch", _batch, shape=shape(m, 9, unit + 64))
    for dtype in dtypes.FLOATS:
        yield case(op, usual, "extremes", _extremes, dtype=dtype)
    if format.matmul.sum == "whole_row":
        yield case(op, usual, "large_sums", _large_sums, shape=(4, 8, 8192))
    for scale in (
        ("0", "1e-16", "-2", "1e38", "inf", "nan") if format.blocks.size == "tensor" else ()
    ):
        yield case(op, usual, "extremes", _one_scale, scale=scale)
    yield case(op, usual, "edges", _random, shape=shape(9, 130, 256), dtype="float32")
    yield case(op, usual, "quantized_x", _quantized_x, shape=shape(3, 5, 150))
    for view in views.STRIDED:
        sizes = shape(3, 5, 46)
        yield case(
            op, usual, "strides", _random, shape=sizes, dtype="bfloat16", bias="bfloat16", view=view
        )
    for batch in ((), (2, 3)):
        yield case(op, usual, "batch_dims", _batch_dims, batch=batch)
    # Where blocks cross rows, the second stack's matrices share one.
    yield case(op, usual, "stacks", stack, x=(2, 3), w=(2, 5), k=b.width(usual, 64), bias=(2, 5))
    yield case(op, usual, "stacks", stack, x=(3,), w=(2, 5), k=b.width(usual, 46), bias=(5,))
    for sizes in (shape(0, 3, 64), shape(2, 0, 64), (2, 3, 0)):
        yield case(op, usual, "empty", _random, shape=sizes, dtype="float32", bias="float32")


def _random(
    source: Source,
    encoding: Encoding,
    shape: Shape,
    dtype: str,
    bias: str | None = None,
    view: str = "dense",
) -> Problem:
    m, n, k = shape
    return Problem(
        "matmul",
        x=b.for_view(source.floats((m, k), dtype), view),
        w=b.random_tensor(source, encoding, (n, k)),
        bias=None if bias is None else source.floats((n,), bias),
        view=view,
        prepared=bias is None,
    )


def _slice_sums(source: Source, encoding: Encoding, shape: Shape, slices: Shape) -> Problem:
    """Each sum must be what the whole matmul gives where x is zero outside that slice."""
    (m, n, k), cut = shape, Cut(shape[2], range(*slices))
    x, w, columns = source.floats((m, k)), b.random_tensor(source, encoding, (n, k)), cut.columns
    x[-1, columns.start] = np.nan
    alone = np.zeros((m, len(cut.slices), k), np.float32)
    for index, (start, stop) in enumerate(itertools.pairwise(cut.edges)):
        own = slice(columns.start + start, columns.start + stop)
        alone[:, index, own] = x[:, own]
    known = {"out": sb.matmul(alone, w, backend="reference")}
    x, w = x[:, columns.start : columns.stop].copy(), cutting.take_columns(w, columns)
    return Problem("matmul", x=x, w=w, cut=cut, known=known, prepared=True)


def _mixed(source: Source, encoding: Encoding, shape: Shape, dtype: str, bias: str) -> Problem:
    m, n, k = shape
    x, w = source.floats((m, k), "bfloat16"), b.random_tensor(source, encoding, (n, k))
    return Problem("matmul", x=x, w=w, bias=source.floats((n,), bias), dtype=dtype)


def _batch_dims(source: Source, encoding: Encoding, batch: Shape) -> Problem:
    k = b.width(encoding, 64)
    x, w = source.floats((*batch, k), "float16"), b.random_tensor(source, encoding, (5, k))
    return Problem("matmul", x=x, w=w)


def stack(source: Source, encoding: Encoding, x: Shape, w: Shape, k: int, bias: Shape) -> Problem:
    """`x` and `w` are the shapes before K."""
    return Problem(
        "matmul",
        x=source.floats((*x, k), "bfloat16"),
        w=b.random_tensor(source, encoding, (*w, k)),
        bias=source.floats(bias, "bfloat16"),
        prepared=len(bias) > 1,
    )


def _groups(source: Source, encoding: Encoding, shape: Shape, order: str) -> Problem:
    m, n, k = shape
    w = b.grouped(source, encoding, (n, k), order)
    return Problem("matmul", x=source.floats((m, k)), w=w, prepared=True)


def _batch(source: Source, encoding: Encoding, shape: Shape) -> Problem:
    m, n, k = shape
    row, w = source.floats((k,)), b.random_tensor(source, encoding, (n, k))
    x, known = b.among_nan(row, sb.matmul(row, w, backend="reference"), m)
    return Problem("matmul", x=x, w=w, known={"out": known}, prepared=True)


def _quantized_x(source: Source, encoding: Encoding, shape: Shape) -> Problem:
    """The padding of x holds arbitrary codes, and its sums, where unused, are NaN."""
    m, n, k = shape
    unused = {} if "minimum" in encoding.fields else {"sum": cast(np.nan, "float32")}
    x = b.random_tensor(source, encoding.activation, (m, k), **unused)
    return Problem("matmul", x=x, w=b.random_tensor(source, encoding, (n, k)))


def _large_sums(source: Source, encoding: Encoding, shape: Shape) -> Problem:
    """Codes of one sign take the sum, and each split of it, far past what an f32 holds exactly."""
    m, n, k = shape
    x = b.random_tensor(source, encoding.activation, (m, k), code=source.integers((m, k), 32) + 96)
    w = b.random_tensor(source, encoding, (n, k), code=source.integers((n, k), 32) + 96)
    return Problem("matmul", x=x, w=w)


def _one_scale(source: Source, encoding: Encoding, scale: str) -> Problem:
    w = b.random_tensor(source, encoding, (3, 64), scale=cast(float(scale), "float32"))
    return Problem("matmul", x=source.floats((2, 64)), w=w)


def _extremes(source: Source, encoding: Encoding, dtype: str) -> Problem:
    """Each special weight scale meets a spread of special activation scales and biases."""
    k = b.block_of(encoding)
    special = {
        name: values[:: 1 if name == "scale" else -1]
        for name, values in b.special_scales(encoding).items()
    }
    n = len(special["scale"])
    if encoding.format.blocks.size == "tensor":
        special["scale"] = cast(2.0**-49, "float32")
    x_blocks = k // b.block_of(encoding.activation) if encoding.block_elems else 1
    floats = np.resize(b.special_floats("float32"), n)
    x_scales = floats[source.permutation(n)[:10]]
    floor = spec.load().matmul.factor_floor
    x_scales = np.concatenate([x_scales, cast([*b.around(floor), 1, 1e30, np.inf], "float32")])
    x = b.random_tensor(
        source,
        encoding.activation,
        (len(x_scales), k),
        scale=np.repeat(x_scales, x_blocks),
        sum=np.repeat(np.roll(x_scales, 3), x_blocks),
    )
    bias = floats[source.permutation(n)] if dtype != "float32" else None
    w = b.random_tensor(source, encoding, (n, k), **special)
    return Problem("matmul", x=x, w=w, bias=bias, dtype=dtype)
