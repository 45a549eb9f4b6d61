"""The terms of a matmul summed by blocks (matmul.term), for a tile of features by tokens.

Every product and sum of floats here is a step of the spec. None may be fused or reordered.

A `Tile` says which rows a program has. Rows past the end of an operand repeat its last row, and are
not stored, so only K needs masks, and only when RAGGED: a masked load gives 0, and its term adds 0.
REGULAR is that of `matmul_blocks.is_regular`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from samebits import spec
from samebits_triton import prepared, static
from samebits_triton.kernels import fields, floats, nibbles, scales

_SPEC = spec.load()
X_FILL = tl.constexpr(_SPEC.fill("matmul", "x"))
WEIGHT_FILL = tl.constexpr(_SPEC.fill("matmul", "w"))
K_TILE_BYTES = tl.constexpr(prepared.K_TILE_BYTES)


class Tile(NamedTuple):
    x: static.Fields
    weight: static.Fields
    levels: tl.tensor
    """The table of the nested scales."""
    x_first_block: tl.tensor
    """For each token, the index of the first block of its row."""
    token: tl.tensor
    staged_pitch: tl.tensor
    """If x's scales and sums are those of `stage_factors`, the length of their rows."""
    feature: tl.tensor
    n: tl.tensor
    k: tl.tensor
    origin: tl.tensor
    """If the weight's rows are slices, the column at which each starts. Columns count from it."""
    row_columns: tl.tensor
    x_columns: tl.tensor
    """How many columns each row of the weight has, and each of x. Unless they are slices, k."""


@triton.jit
def load_within(
    pointer: tl.tensor, inside: tl.tensor, FILL: tl.constexpr, RAGGED: tl.constexpr
) -> tl.tensor:
    if RAGGED:
        return tl.load(pointer, inside, FILL)
    else:
        return tl.load(pointer)


@triton.constexpr_function
def _log2(power: int) -> int:
    return power.bit_length() - 1


@triton.jit
def _index(tile: Tile, column: tl.tensor, ELEMS: tl.constexpr) -> tl.tensor:
    """column // ELEMS. A division would spend instructions on the case of a negative column."""
    return tl.cast(column >> _log2(ELEMS), tile.feature.dtype)


@triton.jit
def _rows(tile: Tile, ELEMS: tl.constexpr) -> tl.tensor:
    """Where each row starts, in a buffer that has N entries for every ELEMS columns."""
    if tile.origin is None:
        return tile.feature
    else:
        return tile.feature + _index(tile, tile.origin, ELEMS) * tile.n


@triton.jit
def _weight_field(
    buffer: tl.tensor,
    tile: Tile,
    column: tl.tensor,
    FIELD: tl.constexpr,
    RAGGED: tl.constexpr,
    IN_WORDS: tl.constexpr,
) -> tl.tensor:
    values = buffer + _index(tile, column, FIELD.elems) * tile.n
    row, inside = _rows(tile, FIELD.elems), column < tile.row_columns
    SHARING: tl.constexpr = 32 // FIELD.dtype.primitive_bitwidth
    if IN_WORDS and SHARING > 1:
        # Triton prefetches nothing narrower than a word, so a value comes with its neighbours.
        words = values.to(tl.pointer_type(tl.int32)) + (row >> _log2(SHARING))
        word = load_within(words, inside, WEIGHT_FILL, RAGGED)
        shift = (row & (SHARING - 1)) * FIELD.dtype.primitive_bitwidth
        return fields.from_bits(word >> shift, FIELD.dtype)
    else:
        return load_within(values + row, inside, WEIGHT_FILL, RAGGED)


@triton.jit
def _x_factor(
    buffer: tl.tensor, tile: Tile, column: tl.tensor, FORMAT: tl.constexpr, RAGGED: tl.constexpr
) -> tl.tensor:
    block = _index(tile, column, FORMAT.x_block_elems)
    if tile.staged_pitch is None:
        values = (buffer + tile.x_first_block) + block
        return floats.read_factor(load_within(values, column < tile.x_columns, X_FILL, RAGGED))
    else:
        values = (buffer + tile.token) + block * tile.staged_pitch
        return load_within(values, column < tile.x_columns, X_FILL, RAGGED)


@triton.jit
def _block_scale(
    stored: tl.tensor, tile: Tile, column: tl.tensor, exists: tl.tensor, FORMAT: tl.constexpr
) -> tl.tensor:
    """The scale of each row's block at `column`."""
    if FORMAT.nested_scale is None:
        return scales.upcast(stored, FORMAT)
    else:
        if tile.origin is not None:
            column += tile.origin
        block = (tile.feature * tile.k + column).to(tl.uint64) // FORMAT.block_elems
        return scales.nested(stored, block, exists, tile.weight, tile.levels, FORMAT)


@triton.jit
def _dw(dw: tl.tensor, multiple: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """The factor floor is far above the scale floor, so it alone decides what reads as zero."""
    if multiple is not None:
        dw *= multiple.to(tl.float32)
    if FORMAT.product_factor != 1.0:
        dw *= FORMAT.product_factor
    if FORMAT.scale.dtype == tl.float16:  # No f16 but zero comes near the floor.
        return floats.nan_unless_finite(dw)
    else:
        return floats.read_factor(dw)


@triton.jit
def _k_tiles(
    tile: Tile, column: tl.tensor, K_TILES: tl.constexpr, FORMAT: tl.constexpr, RAGGED: tl.constexpr
) -> tl.tensor:
    """The bytes of K_TILES K tiles from `column` on, side by side."""
    byte = tl.arange(0, K_TILES * K_TILE_BYTES)[None, :]
    k_tile_pitch = tl.cast(tile.n, tile.feature.dtype) * K_TILE_BYTES
    offset = (
        _rows(tile, FORMAT.k_tile_elems)[:, None] * K_TILE_BYTES
        + byte // K_TILE_BYTES * k_tile_pitch
        + byte % K_TILE_BYTES
    )
    pointer = (tile.weight.code + offset) + _index(tile, column, FORMAT.k_tile_elems) * k_tile_pitch
    columns = tl.expand_dims(tl.cast(tile.row_columns, tile.feature.dtype), -1)
    inside = column + byte // K_TILE_BYTES * FORMAT.k_tile_elems < columns
    return load_within(pointer, inside, WEIGHT_FILL, RAGGED)


@triton.jit
def _x_codes(
    tile: Tile, column: tl.tensor, PART: tl.constexpr, FORMAT: tl.constexpr, RAGGED: tl.constexpr
) -> tl.tensor:
    """A block, with zeros outside the PART-th of its terms."""
    lane = tl.arange(0, FORMAT.x_block_elems)[:, None]
    rows = tile.x.code + tile.x_first_block[None, :] * FORMAT.x_block_elems + lane
    if FORMAT.terms_per_block > 1:
        in_term = lane // (FORMAT.x_block_elems // FORMAT.terms_per_block) == PART
        if RAGGED:
            in_term &= column + lane < tile.x_columns
        return tl.load(rows + column, in_term, X_FILL)
    else:
        return load_within(rows + column, column + lane < tile.x_columns, X_FILL, RAGGED)


@triton.jit
def _add_term(
    total: tl.tensor,
    qw: tl.tensor,
    tile: Tile,
    column: tl.tensor,
    PART: tl.constexpr,
    FORMAT: tl.constexpr,
    RAGGED: tl.constexpr,
    REGULAR: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tensor:
    """Adds the term of x's block at `column` and the PART-th sub-block of it (matmul.overlap)."""
    weight, x_column = tile.weight, column
    if FORMAT.offset > 0:
        qw = nibbles.subtract(qw, tl.full((1, 1), FORMAT.offset, tl.int8), PTX)
    if FORMAT.terms_per_block > 1:
        column += PART * FORMAT.sub_block_elems
    # The factors are loaded before the dot, so that their latency passes while it runs.
    scale = _weight_field(weight.scale, tile, column, FORMAT.scale, RAGGED, REGULAR)
    scale = _block_scale(scale, tile, column, column < tile.row_columns, FORMAT)
    if FORMAT.sub_scale is None:
        dw = _dw(scale, None, FORMAT)
    else:
        multiple = _weight_field(weight.sub_scale, tile, column, FORMAT.sub_scale, RAGGED, REGULAR)
        dw = _dw(scale, multiple, FORMAT)
    dx = _x_factor(tile.x.scale, tile, column, FORMAT, RAGGED)
    if FORMAT.minimum is not None:
        mw = scales.read(
            _weight_field(weight.minimum, tile, column, FORMAT.minimum, RAGGED, REGULAR), FORMAT
        )
        if FORMAT.sub_minimum is not None:
            multiple = _weight_field(
                weight.sub_minimum, tile, column, FORMAT.sub_minimum, RAGGED, REGULAR
            )
            mw *= multiple.to(tl.float32)
        x_sum = _x_factor(tile.x.sum, tile, column, FORMAT, RAGGED)
    if FORMAT.zero_point is not None:
        # Never in words, after which Triton would move the codes through shared memory again.
        zero_point = _weight_field(
            weight.zero_point, tile, column, FORMAT.zero_point, RAGGED, False
        )
        qw = nibbles.subtract(qw, (zero_point & FORMAT.largest_code).to(tl.int8)[:, None], PTX)

    dot = tl.dot(qw, _x_codes(tile, x_column, PART, FORMAT, RAGGED), out_dtype=tl.int32)
    term = dot.to(tl.float32) * (dw[:, None] * dx[None, :])
    if FORMAT.minimum is not None:
        shift = mw[:, None] * x_sum[None, :]
        term = term + shift if FORMAT.adds_minimum else term - shift
    return total + term


@triton.jit
def _add_crossing_terms(
    total: tl.tensor,
    qw: tl.tensor,
    tile: Tile,
    column: tl.tensor,
    FORMAT: tl.constexpr,
) -> tl.tensor:
    """matmul.overlap: the terms of the weight block in which `column` lies, and of the next."""
    X_BLOCK: tl.constexpr = FORMAT.x_block_elems
    start = tile.feature * tile.k + column
    block = start // FORMAT.block_elems
    in_block = (FORMAT.block_elems - start % FORMAT.block_elems).to(tl.int32)
    qx, dx = (
        _x_codes(tile, column, 0, FORMAT, True),
        _x_factor(tile.x.scale, tile, column, FORMAT, True),
    )
    for second in tl.static_range(2):
        exists = (column + second * in_block < tile.k) & (second * in_block < X_BLOCK)
        stored = tl.load(tile.weight.scale + block + second, exists, WEIGHT_FILL)
        scale = _block_scale(stored, tile, column + second * in_block, exists, FORMAT)
        dw = _dw(scale, None, FORMAT)
        in_term = (tl.arange(0, X_BLOCK)[None, :] >= in_block[:, None]) == (second == 1)
        dot = tl.dot(tl.where(in_term, qw, 0).to(tl.int8), qx, out_dtype=tl.int32)
        total += dot.to(tl.float32) * (dw[:, None] * dx[None, :])
    return total


@triton.jit
def add_terms(
    total: tl.tensor,
    tile: Tile,
    start: tl.tensor,
    STEP: tl.constexpr,
    FORMAT: tl.constexpr,
    RAGGED: tl.constexpr,
    REGULAR: tl.constexpr,
    CROSSING: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tensor:
    """Adds the terms of STEP columns, in order."""
    X_BLOCK: tl.constexpr = FORMAT.x_block_elems
    FEATURES: tl.constexpr = total.shape[0]
    K_TILES: tl.constexpr = X_BLOCK // FORMAT.k_tile_elems
    for block in tl.static_range(STEP // X_BLOCK):
        column = start + block * X_BLOCK
        if FORMAT.k_tile_elems == K_TILE_BYTES:
            qw = _k_tiles(tile, column, K_TILES, FORMAT, RAGGED).to(tl.int8, bitcast=True)
        elif FORMAT.k_tile_elems <= X_BLOCK:
            low, high = nibbles.split(_k_tiles(tile, column, K_TILES, FORMAT, RAGGED), FORMAT, PTX)
            # Back in column order. This only renames registers.
            halves = tl.reshape(tl.join(low, high), (FEATURES, K_TILES, K_TILE_BYTES, 2))
            qw = tl.reshape(tl.permute(halves, (0, 1, 3, 2)), (FEATURES, X_BLOCK))
        elif block % 2 == 0:
            qw, high = nibbles.split(_k_tiles(tile, column, 1, FORMAT, RAGGED), FORMAT, PTX)
        else:
            qw = high
        if CROSSING:
            total = _add_crossing_terms(total, qw, tile, column, FORMAT)
        else:
            for part in tl.static_range(FORMAT.terms_per_block):
                total = _add_term(total, qw, tile, column, part, FORMAT, RAGGED, REGULAR, PTX)
    return total
