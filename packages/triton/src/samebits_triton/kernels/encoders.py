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
