"""Folds tiles of a weight to int8 (fold.codes). docs/backends.md gives their layout.

A warp takes a tile, and a thread takes one run of row g and of row g + 8. Tensors are indexed
[thread, which of the two rows, word], and all work is on whole words of four or eight codes.

A tensor core wants each thread to hold 4 columns of every 16. So that no code has to change
threads, the product takes a block's columns in *operand order*: column 32 * run + 4 * j + i comes
at 16 * j + 4 * run + i. x is staged in the same order.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from samebits import spec
from samebits.folding import tiling
from samebits_triton.kernels import floats
from samebits_triton.kernels.words import SIGNS, bytes_of, operand, prmt

ROWS, COLUMNS, RUN = map(tl.constexpr, (tiling.ROWS, tiling.COLUMNS, tiling.RUN))
_WORDS_PER_BIT = tl.constexpr(tiling.ROWS * tiling.COLUMNS // 32)
_BYTES, _EVEN_BYTES, _HALVES = map(tl.constexpr, (0x01010101, 0x00FF00FF, 0x10001))
# A half of a word holds qw * r + c + 128, and 32768 more so that it never borrows from the other.
# Its high byte is then w8 + 128. Both constants are 0x80808080.
_BIASES = SIGNS
assert spec.load().fold.fraction_bits == 8

_FIRST_WITH_E4M3 = tl.constexpr(89)
# The product is exact, so fusing changes nothing. Beside 1536, an f16's low byte is an integer.
_FOLD_E4M3 = tl.constexpr("""{
.reg .b16 low, high;
.reg .b32 first, second, rounder;
mov.b32 {low, high}, $1;
mov.b32 rounder, 0x66006600;
cvt.rn.f16x2.e4m3x2 first, low;
cvt.rn.f16x2.e4m3x2 second, high;
fma.rn.f16x2 first, first, $2, rounder;
fma.rn.f16x2 second, second, $2, rounder;
prmt.b32 $0, first, second, 0x6420;
}""")


class Threads(NamedTuple):
    """Where each thread reads, in any K tile."""

    tile: tl.tensor
    """The first word of its tile."""
    lane: tl.tensor
    """Its lane in the warp, which is 4 * g + run."""
    row_factor: tl.tensor
    """The F of fold.codes, for each of its two rows."""


@triton.jit
def _both_rows(upper: tl.tensor, DISTANCE: tl.constexpr) -> tl.tensor:
    """Loads a thread's two rows. With a single load, Triton would give them to two threads."""
    return tl.where(tl.arange(0, 2)[None, :, None] == 0, tl.load(upper), tl.load(upper + DISTANCE))


@triton.jit
def threads(
    rows: tl.tensor,
    first_tile: tl.tensor,
    row_tiles: tl.tensor,
    FEATURES: tl.constexpr,
    TILING: tl.constexpr,
) -> Threads:
    """For FEATURES rows from `first_tile` on. The last tile stands in for those past it."""
    thread = tl.arange(0, FEATURES // ROWS * 32)[:, None, None]
    tile, lane = tl.minimum(thread >> 5, row_tiles - 1 - first_tile), thread & 31
    row = (first_tile + tile) * ROWS + (lane >> 2)
    return Threads(tile * (TILING.tile_bytes // 4), lane, _both_rows(rows + 2 * row, 2 * 8))


@triton.jit
def address(
    tiles: tl.tensor,
    k_tile: tl.tensor,
    row_tile: tl.tensor,
    row_tiles: tl.tensor,
    TILING: tl.constexpr,
) -> tl.tensor:
    index = tl.cast(k_tile, tl.int64) * row_tiles + row_tile
    return tiles.to(tl.pointer_type(tl.int32)) + index * (TILING.tile_bytes // 4)


@triton.jit
def _runs(part: tl.tensor, at: Threads, word: tl.tensor, WORDS: tl.constexpr) -> tl.tensor:
    """Loads one word of each thread's two runs, where a run has WORDS words."""
    return _both_rows(part + (at.tile + WORDS * at.lane + word), 32 * WORDS)


@triton.jit
def _nibbles(part: tl.tensor, at: Threads, BITS: tl.constexpr) -> tl.tensor:
    """A run's four words of nibbles, from a part with BITS of each code. Other bits lie above."""
    word = tl.arange(0, 4)[None, None, :]
    if BITS == 4:
        return _runs(part, at, word, 4)
    else:
        shared = _runs(part, at, 0, BITS)
        if BITS == 2:
            shared = tl.where(word < 2, shared, _runs(part, at, 1, BITS))
        return shared >> (BITS * word & 3)


@triton.jit
def _field_bits(tiles: tl.tensor, at: Threads, value: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    """A field's value, in the low bits. Triton prefetches only whole words, so those are read."""
    SIZE: tl.constexpr = FIELD.dtype.primitive_bitwidth // 8
    half = tl.arange(0, 2)[None, :, None]
    byte = ((at.lane >> 2) * FIELD.values + value) * (2 * SIZE)
    words = tiles + (at.tile + FIELD.start // 4 + (byte >> 2))
    if SIZE == 4:
        return tl.load(words + half)
    else:
        return tl.load(words) >> 8 * ((byte & 3) + half * SIZE)


@triton.jit
def _field(tiles: tl.tensor, at: Threads, FIELD: tl.constexpr) -> tl.tensor:
    """The value for each word of codes, as an int32 or an f32."""
    run = at.lane & 3
    if FIELD.values <= 4:
        bits = _field_bits(tiles, at, run * FIELD.values >> 2, FIELD)
    else:
        first, second = (
            _field_bits(tiles, at, 2 * run, FIELD),
            _field_bits(tiles, at, 2 * run + 1, FIELD),
        )
        bits = tl.where(tl.arange(0, 4)[None, None, :] < 2, first, second)
    if FIELD.dtype.is_fp32():
        return floats.from_bits(bits)
    elif FIELD.dtype.is_floating():
        return floats.upcast(bits.to(tl.int16).to(FIELD.dtype, bitcast=True))
    else:
        return bits.to(FIELD.dtype).to(tl.int32)


@triton.jit
def _r(tiles: tl.tensor, at: Threads, TILING: tl.constexpr) -> tl.tensor:
    """The r of fold.codes. One out of range meets only levels of 0, or its row gives NaN."""
    if TILING.factor is not None:
        return _field(tiles, at, TILING.factor)
    else:
        dw = _field(tiles, at, TILING.scale)
        if TILING.ue8m0_scales:
            dw = floats.from_bits(dw << 23)
        if TILING.sub_scale is not None:
            multiple = _field(tiles, at, TILING.sub_scale)
            dw *= (multiple & 15 if TILING.paired_sub_scales else multiple).to(tl.float32)
        if TILING.level_factor != 1.0:
            dw *= TILING.level_factor
        return floats.nearest_integer(dw * at.row_factor)


@triton.jit
def _addend(tiles: tl.tensor, at: Threads, r: tl.tensor, TILING: tl.constexpr) -> tl.tensor:
    """What both halves of a word add to code * r."""
    c = r * -TILING.code_offset
    if TILING.zero_point is not None:
        c -= r * _field(tiles, at, TILING.zero_point)
    if TILING.minimum is not None:
        minimum = _field(tiles, at, TILING.minimum)
        if TILING.sub_minimum is not None:
            multiple = _field(tiles, at, TILING.sub_minimum)
            minimum *= (multiple >> 4 if TILING.paired_sub_scales else multiple).to(tl.float32)
        scaled = floats.nearest_integer(minimum * at.row_factor)
        c += scaled if TILING.adds_minimum else -scaled
    return c * _HALVES + _BIASES


@triton.jit
def _fold_bytes(
    codes: tl.tensor, r: tl.tensor, addend: tl.tensor, BITS: tl.constexpr, PTX: tl.constexpr
) -> tl.tensor:
    """Folds four unsigned codes, with one multiply-add for each two."""
    even = (codes & _EVEN_BYTES) * r + addend
    if PTX and BITS > 4:  # With 4 bits, this mask merges with the one before it.
        odd = prmt(codes, tl.zeros_like(codes), 0x4341, PTX) * r + addend
    else:
        odd = (codes >> 8 & _EVEN_BYTES) * r + addend
    if PTX:
        return prmt(even, odd, 0x7351, PTX) ^ SIGNS
    else:
        return (even >> 8 & _EVEN_BYTES | odd & ~_EVEN_BYTES) ^ SIGNS


@triton.jit
def _fold_entries(r: tl.tensor, ENTRIES: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    """Four entries of a table, as `static.tiling_of` pairs them."""
    return prmt(r * ENTRIES[0] + _BIASES, r * ENTRIES[1] + _BIASES, ENTRIES[2], PTX) ^ SIGNS


@triton.jit
def _look_up(codes: tl.tensor, r: tl.tensor, TILING: tl.constexpr, PTX: tl.constexpr) -> tl.tuple:
    """Folds the table. Four codes then take a prmt for each half of it, and one to choose."""
    t0, t1 = _fold_entries(r, TILING.table[0], PTX), _fold_entries(r, TILING.table[1], PTX)
    t2, t3 = _fold_entries(r, TILING.table[2], PTX), _fold_entries(r, TILING.table[3], PTX)
    index, half = codes & 0x77777777, codes >> 1 & 0x44444444 | 0x32103210
    first = prmt(prmt(t0, t1, index, PTX), prmt(t2, t3, index, PTX), half, PTX)
    index, half = index >> 16, half >> 16
    return first, prmt(prmt(t0, t1, index, PTX), prmt(t2, t3, index, PTX), half, PTX)


@triton.jit
def _look_up_crossing(
    codes: tl.tensor, tiles: tl.tensor, at: Threads, TILING: tl.constexpr, PTX: tl.constexpr
) -> tl.tuple:
    """Where blocks cross rows, one may end inside a word. So a word is folded with both its r."""
    SIZE: tl.constexpr = TILING.sub_block_elems
    column = (at.lane & 3) * RUN + 8 * tl.arange(0, 4)[None, None, :]
    column += _field(tiles, at, TILING.phase)
    r = _field_bits(tiles, at, column // SIZE, TILING.factor).to(tl.int16).to(tl.int32)
    first, second = _look_up(codes, r, TILING, PTX)
    r = _field_bits(tiles, at, (column + 7) // SIZE, TILING.factor).to(tl.int16).to(tl.int32)
    next_first, next_second = _look_up(codes, r, TILING, PTX)
    # A mask of the bytes from the block's end on. Two shifts, since it may move by all 64 bits.
    shift = 4 * tl.minimum(SIZE - column % SIZE, 8).to(tl.int64)
    later = tl.full(shift.shape, -1, tl.int64) << shift << shift
    first ^= (first ^ next_first) & later.to(tl.int32)
    return first, second ^ (second ^ next_second) & (later >> 32).to(tl.int32)


@triton.jit
def _fold_floats(codes: tl.tensor, f: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """fold.float_levels, for four codes. The low 16 bits of `f` are its f16."""
    if PTX >= _FIRST_WITH_E4M3:
        twice = (f & 0xFFFF) * _HALVES
        return tl.inline_asm_elementwise(_FOLD_E4M3, "=r,r,r", [codes, twice], tl.int32, True, 1)
    else:
        factor = f.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * 256.0
        folded = tl.zeros_like(codes)
        for shift in tl.static_range(0, 32, 8):
            level = floats.e4m3_over_256(codes >> shift)
            folded |= (floats.nearest_integer(level * factor) & 255) << shift
        return folded


@triton.jit
def fold_runs(tiles: tl.tensor, at: Threads, TILING: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    """w8 of the tiles from this `address` on, as the 8 words of each run."""
    BITS: tl.constexpr = TILING.code_bits
    tl.static_assert(BITS < 8 or TILING.sub_block_elems >= RUN)
    LOW: tl.constexpr = 4 if BITS >= 4 else 2  # The bits of a code in the tile's first part.
    codes, second_part = _nibbles(tiles, at, LOW), tiles + LOW * _WORDS_PER_BIT
    if BITS == 8:
        first, second = codes, _nibbles(second_part, at, 4)
    elif TILING.table is None:
        LOW_MASK: tl.constexpr = _BYTES * ((1 << LOW) - 1)
        first, second = codes & LOW_MASK, codes >> 4 & LOW_MASK
        if BITS > LOW:
            MASK: tl.constexpr = _BYTES * ((1 << BITS) - (1 << LOW))
            high = _nibbles(second_part, at, BITS - LOW)
            first, second = first | high << LOW & MASK, second | high >> (4 - LOW) & MASK

    if TILING.phase is not None:
        first, second = _look_up_crossing(codes, tiles, at, TILING, PTX)
    elif TILING.table is not None:
        first, second = _look_up(codes, _r(tiles, at, TILING), TILING, PTX)
    elif TILING.float_levels:
        f = _field_bits(tiles, at, 0, TILING.factor)
        first, second = _fold_floats(first, f, PTX), _fold_floats(second, f, PTX)
    else:
        r = _r(tiles, at, TILING)
        addend = _addend(tiles, at, r, TILING)
        first = _fold_bytes(first, r, addend, BITS, PTX)
        second = _fold_bytes(second, r, addend, BITS, PTX)

    words = tl.join(first, second)
    if BITS == 8:
        words = tl.permute(words, (0, 1, 3, 2))
    return tl.reshape(words, (at.lane.numel, 2, 8))


@triton.jit
def fold(tiles: tl.tensor, at: Threads, TILING: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    """The same w8, as rows by columns in operand order."""
    words = fold_runs(tiles, at, TILING, PTX)
    TILES: tl.constexpr = at.lane.numel // 32
    w8 = tl.reshape(bytes_of(words), (TILES, 8, 4, 2, 8, 4))  # Tile, g, run, half, j, i.
    return operand(tl.permute(w8, (0, 3, 1, 4, 2, 5)), TILES * ROWS, PTX)
