"""Cases of quantize."""

import itertools
from collections.abc import Iterator

import numpy as np

from samebits import spec
from samebits.arrays import Shape, dtypes
from samebits.backend import Encoding
from samebits.formats import codebook
from samebits.formats.layout import ceil_div
from samebits_conformance import views
from samebits_conformance.case import Case, Problem, case
from samebits_conformance.cases import building as b
from samebits_conformance.source import Source, cast

# On either side of the tile sizes that kernels are likely to have.
TILE_EDGES = (255, 513, 1023, 4097)
# For blocks of several rows: whole ones, short ones on both edges, and a stack.
SHAPES_OF_2D_BLOCKS = ((256, 256), (129, 130), (2, 130, 257))


def cases(format: spec.Format) -> Iterator[Case]:
    if format.encoder is None:
        return
    usual, op = b.default(format), "quantize"
    block = b.block_of(usual)
    shape: Shape
    for i, encoding in enumerate(b.encodings(format)):
        size = b.block_of(encoding)
        for dtype in dtypes.FLOATS if encoding is usual else [b.dtype_in_turn(i)]:
            yield case(op, encoding, "values", _random, shape=(5, 3 * size), dtype=dtype)
            for only in [*_CEILINGS, "all"] if _has_one_amax(format) else ["all"]:
                yield case(op, encoding, "extremes", _extremes, dtype=dtype, blocks=only)
        for columns in b.widths(encoding, (1, size - 1, size + 1, 3 * size + 2)):
            yield case(op, encoding, "tail", _random, shape=(3, columns), dtype=b.dtype_in_turn(i))

    for i, size in enumerate((32, 128) if "symmetric" in format.params else ()):
        encoding = Encoding.of(format.name, {"block_size": size, "symmetric": True})
        yield case(op, encoding, "tail", _random, shape=(5, 3 * size + 2), dtype=b.dtype_in_turn(i))
        yield case(op, encoding, "ties", _ties, dtype="float32")
        yield case(op, encoding, "extremes", _extremes, dtype=b.dtype_in_turn(i + 1), blocks="all")

    # Every count of blocks up to 17, where a kernel that takes several at once would overrun.
    for count in range(1, 18):
        shape = (count, block) if format.blocks.size == "row" else (count * block,)
        shape = (1, *shape) if format.blocks.rows > 1 else shape
        yield case(op, usual, "tail", _random, shape=shape, dtype="bfloat16")
    for columns in b.widths(usual, TILE_EDGES):
        yield case(op, usual, "tail", _random, shape=(17, columns), dtype="float16")
    yield case(op, usual, "tail", _random, shape=(1000, b.width(usual, 1000)), dtype="bfloat16")
    yield case(op, usual, "values", _random, shape=(2, 3, 2, b.width(usual, 70)), dtype="float32")
    if format.blocks.span == "flat":
        yield case(op, usual, "values", _random, shape=(), dtype="float32")

    for dtype in dtypes.FLOATS:
        yield case(op, usual, "ties", _ties, dtype=dtype)
    if usual.encodes_records:
        yield case(op, usual, "magnitudes", _magnitudes)
        for dtype in dtypes.FLOATS:
            yield case(op, usual, "patterns", patterns, dtype=dtype)
    for dtype in dtypes.FLOATS if isinstance(format.encoder, spec.MinMaxEncoder) else ():
        yield case(op, usual, "minimums", _minimums, dtype=dtype)
    if usual.block_elems is None or _has_one_amax(format):
        for view, where in itertools.product(("dense", "transposed"), (0, 4500, 8999)):
            for value in ("nan", "inf", "1000"):
                yield case(op, usual, "extremes", _long_row, value=value, column=where, view=view)
    for view in views.STRIDED:
        for shape in ((3, b.width(usual, 46)), (67, 2 * block)):
            yield case(op, usual, "strides", _random, shape=shape, dtype="bfloat16", view=view)
    for view in ("transposed", "every_second_row"):
        shape = (2, 3, b.width(usual, 46))
        yield case(op, usual, "strides", _random, shape=shape, dtype="float32", view=view)
    for shape in SHAPES_OF_2D_BLOCKS if format.blocks.rows > 1 else ():
        for view in ("dense", "transposed"):
            yield case(op, usual, "bands", _random, shape=shape, dtype="bfloat16", view=view)
    for shape in ((0, block), (3, 0), (2, 0, block) if format.blocks.rows > 1 else (0,)):
        yield case(op, usual, "empty", _random, shape=shape, dtype="float16")


def _has_one_amax(format: spec.Format) -> bool:
    return format.blocks.size == "tensor" or "row_scale" in format.fields


def _random(
    source: Source, encoding: Encoding, shape: Shape, dtype: str, view: str = "dense"
) -> Problem:
    x = b.for_view(source.floats(shape, dtype), view)
    return Problem("quantize", x=x, encoding=encoding, view=view)


def _long_row(source: Source, encoding: Encoding, value: str, column: int, view: str) -> Problem:
    """One value decides a row that spans several tiles."""
    x = source.floats((2, b.width(encoding, 9000)), "float16")
    x[1, column] = cast(float(value), "float16")
    return Problem("quantize", x=x, encoding=encoding, view=view)


def _ties(source: Source, encoding: Encoding, dtype: str) -> Problem:
    """Values on and beside every boundary between two codes, under exact and inexact scales."""
    encoder, size = encoding.format.encoder, encoding.sub_block_elems or b.block_of(encoding)
    if isinstance(encoder, spec.CodebookEncoder):
        ends, edges = [1.0, -1.0], [sign * t for t in encoder.thresholds for sign in (1, -1)]
    elif isinstance(encoder, spec.NearestEncoder):
        ends, edges = [1.0, -1.0], codebook.midpoints(encoding.format.decoder.table).tolist()
    elif minifloat := encoding.format.decoder.minifloat:
        ends, between = [minifloat.largest, -0.0], codebook.midpoints(minifloat.magnitudes)
        edges = [*between.tolist(), *(-between).tolist()]
    elif table := encoding.format.decoder.table:
        ends, edges = [table[0], table[-1]], codebook.midpoints(table).tolist()
    elif encoding.params.get("symmetric"):
        ends, edges = [7.5, -7.5], [code + 0.5 for code in range(-7, 7)]
    elif isinstance(encoder, spec.SymmetricEncoder):
        ends = [float(encoder.limit), -float(encoder.limit)]
        edges = [code + 0.5 for code in range(-encoder.limit, encoder.limit)]
    elif isinstance(encoder, spec.MinMaxEncoder):
        ends = [-6.0, encoding.largest_code - 6.0]
        edges = [code + 0.5 for code in range(-6, encoding.largest_code - 6)]
    elif encoding.zero_code:
        ends = [-float(encoding.zero_code), encoding.zero_code - 1.0]
        edges = [code + 0.5 for code in range(-encoding.zero_code, encoding.zero_code)]
    else:
        # A zero point of 6.5 is itself a tie.
        ends = [-6.5, encoding.largest_code - 6.5]
        edges = [code + 0.5 for code in range(-7, encoding.largest_code - 6)]
    near = [value for edge in edges for value in b.around(edge)]
    body = np.resize(np.array(near, np.float32), (ceil_div(len(near), size - 2), size - 2))
    blocks = np.concatenate([np.tile(np.array(ends, np.float32), (len(body), 1)), body], axis=1)
    factors = [1.0] if encoding.format.blocks.size == "tensor" else [1.0, 0.9375, 3.0, 0.1]
    x = np.concatenate([blocks * np.float32(factor) for factor in factors])
    width = b.block_of(encoding)
    x = np.resize(x, b.rows_as_blocks(encoding, (ceil_div(x.size, width), width)))
    return Problem("quantize", x=cast(x, dtype), encoding=encoding)


def patterns(source: Source, encoding: Encoding, dtype: str) -> Problem:
    """Sub-blocks that take an encoder's rare branches, each kind alone and among the others."""
    size, sub_size = b.block_of(encoding), encoding.sub_block_elems or 1
    bell = source.floats((2 * size // sub_size + 6, sub_size))
    level, first = bell[:, :1], np.arange(sub_size) == 3
    kinds = [
        *(np.abs(bell), -np.abs(bell), 0 * bell, level + 0 * bell, level * first),
        *(level + bell / 1024, level + bell / 2**20, np.sign(bell) * level, np.rint(4 * bell)),
        *(bell * np.where(first, 100, 1), bell / 4096, bell * bell * bell),
    ]
    alone = np.concatenate(kinds).astype(np.float32)
    x = np.concatenate([alone, alone[source.permutation(len(alone))]])
    return Problem("quantize", x=cast(x, dtype).reshape(-1, size), encoding=encoding)


def _magnitudes(source: Source, encoding: Encoding) -> Problem:
    """The `patterns` at every size from below a search's floors to above its ceiling."""
    x = patterns(source, encoding, "float32").x
    assert isinstance(x, np.ndarray)
    exponents = np.repeat(np.arange(-48, 36, dtype=np.int32), 4)
    x = np.ldexp(x[source.integers(exponents.shape, len(x))], exponents[:, None])
    return Problem("quantize", x=x, encoding=encoding)


def _minimums(source: Source, encoding: Encoding, dtype: str) -> Problem:
    """Blocks whose minimum is one of several zeros, too large, or too close to the maximum."""
    size, floor, subnormal = b.block_of(encoding), spec.load().arithmetic.block_floor, 2.0**-127
    palettes = [
        (0.0, -0.0, 1.0, 2.0),
        (0.0, -0.0, subnormal, -subnormal, 1.0, 2.0),
        (subnormal, -subnormal),
        # The step is finite where the minimum is not.
        *((value, 1.01 * value) for value in (65504.0, 65520.0, -65000.0, -1e5)),
        *((value,) for value in (1e5, floor, -floor)),
        # A range on either side of the floor, and one above it in a zero block.
        *((floor, value) for value in (*b.around(floor), *b.around(2 * floor))),
        (0.75 * floor, -0.75 * floor),
        # Read as zero, the subnormal is a tie.
        (-floor / 16, -(2.0**-126) * 0.99, (encoding.largest_code - 0.5) * floor / 8),
    ]
    blocks = [np.array(each)[source.integers((8, size), len(each))] for each in palettes]
    return Problem("quantize", x=cast(np.concatenate(blocks), dtype), encoding=encoding)


# With one block per tensor the largest value decides, so such a format gets a case per ceiling.
_CEILINGS = {"tiny": 0.995 * 2.0**-100, "floor": 2.0**-100, "large": 3.4e38, "infinite": np.inf}


def _extremes(source: Source, encoding: Encoding, dtype: str, blocks: str) -> Problem:
    """Each special value as a block's largest, as its only one, and as one among ordinary ones."""
    special, size = b.special_floats(dtype).astype(np.float32), b.block_of(encoding)
    ordinary = source.floats((len(special), min(size, 128)))
    fractions = ordinary / np.abs(ordinary).max(axis=1, keepdims=True)
    with np.errstate(all="ignore"):
        # In f64, where the products are exact and normal.
        scaled = (fractions.astype(np.float64) * special[:, None]).astype(np.float32)
    rows = np.concatenate([scaled, np.zeros_like(ordinary), ordinary])
    rows[:, 1] = np.tile(special, 3)
    rows = np.concatenate([rows, np.abs(ordinary[:1]), -np.abs(ordinary[:1])])
    if size > rows.shape[1]:
        rows = np.pad(rows[::7], ((0, 0), (size - rows.shape[1], 0)))
    if blocks in _CEILINGS:
        rows = rows[np.abs(rows).max(axis=1) <= np.float32(_CEILINGS[blocks])]
    x = cast(rows, dtype).reshape(b.rows_as_blocks(encoding, rows.shape))
    return Problem("quantize", x=x, encoding=encoding)
