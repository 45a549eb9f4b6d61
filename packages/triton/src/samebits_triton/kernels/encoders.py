"""The families of encoders. Each turns rows of f32, with their amax, into int32 codes.

Subnormal inputs need no flushing here. Beside an amax above the block floor they are too small to
move a code or a scale, and below it the block is a zero block.
"""

import triton
import triton.language as tl

from samebits import codebook as codebook_cells
from samebits import spec
from samebits_triton.kernels import floats, tiles

_ARITHMETIC = spec.load().arithmetic
BLOCK_FLOOR = tl.constexpr(_ARITHMETIC.block_floor)
RECIPROCAL_CEILING = tl.constexpr(_ARITHMETIC.reciprocal_ceiling)
RECIPROCAL_PRESCALE = tl.constexpr(_ARITHMETIC.reciprocal_prescale)
CELLS = tl.constexpr(codebook_cells.CELLS)
CELL_SCALE = tl.constexpr(codebook_cells.CELL_SCALE)
_ONE_BITS = tl.constexpr(0x3F800000)


@triton.jit
def _prescaled_reciprocal(x: tl.tensor, amax: tl.tensor) -> tl.tuple:
    """arithmetic.reciprocal: x and 1/amax."""
    if x.dtype == tl.float16:  # No f16 is above the ceiling.
        return floats.widen(x), floats.divide(1.0, amax)
    else:
        prescale = tl.where(amax > RECIPROCAL_CEILING, RECIPROCAL_PRESCALE, 1.0)
        return floats.widen(x) * prescale[:, None], floats.divide(1.0, amax * prescale)


@triton.jit
def _cell_tables(FORMAT: tl.constexpr) -> tl.tuple:
    """Each cell's threshold, and its two codes: at or below that threshold, and above it."""
    ENCODER: tl.constexpr = FORMAT.encoder
    cell, half_cell = tl.arange(0, CELLS), tl.arange(0, 2 * CELLS)
    thresholds, codes = tl.zeros(cell.shape, tl.float32), tl.zeros_like(half_cell) + FORMAT.codes[0]
    for i in tl.static_range(len(ENCODER.thresholds)):
        thresholds = tl.where(cell == FORMAT.threshold_cells[i], ENCODER.thresholds[i], thresholds)
        codes = tl.where(half_cell > 2 * FORMAT.threshold_cells[i], FORMAT.codes[i + 1], codes)
    return thresholds, codes.to(tl.uint8)


@triton.jit
def codebook(x: tl.tensor, amax: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """Counts the thresholds below a value by the cells of `samebits.codebook`."""
    ENCODER: tl.constexpr = FORMAT.encoder
    scaled, reciprocal = _prescaled_reciprocal(x, amax)
    normalized = scaled * reciprocal[:, None]
    if ENCODER.sign_code != 0:
        normalized = tl.abs(normalized)
    # The mask drops the rounder's bits, and keeps a NaN inside the tables.
    cell = floats.bits_of(normalized * CELL_SCALE + (floats.ROUNDER + CELLS // 2)) & (CELLS - 1)
    thresholds, codes = _cell_tables(FORMAT)
    above = normalized > tiles.gather(thresholds, cell)
    code = tiles.gather(codes, 2 * cell + above.to(tl.int32)).to(tl.int32)
    if ENCODER.sign_code != 0:
        # From the input, since the product may have underflowed.
        code += tl.where(floats.widen(x) <= -floats.SMALLEST_NORMAL, ENCODER.sign_code, 0)
    return code


@triton.jit
def nearest(x: tl.tensor, amax: tl.tensor, ranks: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """By the entries of `samebits.codebook.ranks`. The few that ordinary data needs stay in L1."""
    scaled, reciprocal = _prescaled_reciprocal(x, amax)
    bits = floats.bits_of(scaled * reciprocal[:, None]) & floats.MAGNITUDE
    # The second bound only catches a block that is not finite.
    bits = tl.minimum(tl.maximum(bits, FORMAT.first_rank << FORMAT.rank_shift), _ONE_BITS)
    entry = tl.load(ranks + ((bits >> FORMAT.rank_shift) - FORMAT.first_rank))
    steps = (entry + bits) >> FORMAT.rank_shift
    return tl.where(scaled < 0.0, tl.maximum(FORMAT.zero_code - steps, 0), FORMAT.zero_code + steps)


@triton.jit
def minifloat_scale(amax: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    if FORMAT.ue8m0_scales:
        exponent = (floats.bits_of(amax) + FORMAT.scale_carry) & floats.EXPONENT
        scale = floats.from_bits(exponent - (FORMAT.minifloat.largest_log2 << 23))
    else:
        scale = floats.divide(amax, FORMAT.minifloat.largest)
    return tl.where(amax < BLOCK_FLOOR, 1.0 * FORMAT.encoder.zero_block_scale, scale)


@triton.jit
def minifloat(x: tl.tensor, scale: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """quantize.minifloat. A float 2^DROPPED times as large has the level's last bit as its own, so
    adding one rounds, and leaves the count of such bits at the low end.
    """
    LEVELS: tl.constexpr = FORMAT.minifloat
    DROPPED: tl.constexpr = 23 - LEVELS.mantissa_bits
    x = floats.widen(x)
    if FORMAT.ue8m0_scales:
        scaled = tl.abs(x) * floats.from_bits(-floats.bits_of(scale) + 2 * _ONE_BITS)
    else:
        scaled = floats.divide(tl.abs(x), scale)
    magnitude = tl.minimum(scaled, LEVELS.largest)
    lowest = floats.bits_of(tl.full((1, 1), LEVELS.smallest_normal, tl.float32))
    exponent = tl.maximum(floats.bits_of(magnitude) & floats.EXPONENT, lowest)
    rounded = floats.bits_of(magnitude + floats.from_bits(exponent + (DROPPED << 23)))
    code = (rounded + ((exponent - lowest) >> DROPPED)) & (LEVELS.sign_code - 1)
    return code | tl.where(floats.bits_of(x) < 0, LEVELS.sign_code, 0)


@triton.jit
def symmetric_scale(amax: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """Before it is rounded to its field. A zero block's is already in place."""
    if FORMAT.encoder.stores == "amax":
        scale = amax
    else:
        scale = floats.divide(amax, FORMAT.encoder.limit)
    return tl.where(amax < BLOCK_FLOOR, 1.0 * FORMAT.encoder.zero_block_scale, scale)


@triton.jit
def symmetric(x: tl.tensor, amax: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """Needs no clamp: three roundings cannot carry |x| <= amax as far as limit + 1/2."""
    ENCODER: tl.constexpr = FORMAT.encoder
    if ENCODER.multiplier == "limit/amax":
        scaled = floats.widen(x) * floats.divide(ENCODER.limit, amax)[:, None]
    elif ENCODER.multiplier == "1/step":
        scaled = floats.widen(x) * floats.divide(1.0, floats.divide(amax, ENCODER.limit))[:, None]
    else:
        scaled, reciprocal = _prescaled_reciprocal(x, amax)
        scaled = scaled * (reciprocal * ENCODER.limit)[:, None]
    if ENCODER.ties == "away":
        # Setting the last bit moves a tie outward, and carries no other value across one.
        scaled = floats.from_bits(floats.bits_of(scaled) | 1)
    return floats.nearest_integer(scaled)


@triton.jit
def range_scale(x: tl.tensor, FORMAT: tl.constexpr) -> tl.tuple:
    """The scale before it is rounded to its field, and the low end of the range."""
    low = tl.minimum(tl.min(floats.widen(x), 1), 0.0)
    high = tl.maximum(tl.max(floats.widen(x), 1), 0.0)
    return floats.divide(high - low, FORMAT.largest_code), low


@triton.jit
def range_codes(x: tl.tensor, low: tl.tensor, scale: tl.tensor, FORMAT: tl.constexpr) -> tl.tuple:
    """The codes and the zero point, from the rounded scale."""
    zero_point = floats.nearest_integer(floats.divide(tl.abs(low), scale))
    zero_point = tl.minimum(zero_point, FORMAT.largest_code)
    code = floats.nearest_integer(floats.divide(floats.widen(x), scale[:, None]))
    return tl.minimum(tl.maximum(code + zero_point[:, None], 0), FORMAT.largest_code), zero_point
