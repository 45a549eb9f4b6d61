"""The families of encoders. Each turns rows of f32, with their amax, into int32 codes.

Subnormal inputs need no flushing here. Beside an amax above the block floor they are too small to
move a code or a scale, and below it the block is a zero block. The exception is min_max, which
subtracts elements from each other.
"""

import triton
import triton.language as tl

from samebits import spec
from samebits.formats import codebook as codebook_cells
from samebits_triton.kernels import floats, lookups

_ARITHMETIC = spec.load().arithmetic
BLOCK_FLOOR = tl.constexpr(_ARITHMETIC.block_floor)
RECIPROCAL_CEILING = tl.constexpr(_ARITHMETIC.reciprocal_ceiling)
RECIPROCAL_PRESCALE = tl.constexpr(_ARITHMETIC.reciprocal_prescale)
LEAST_E4M3_SCALE = tl.constexpr(spec.E4M3.smallest_normal)
LARGEST_E4M3_SCALE = tl.constexpr(spec.E4M3.largest)
CELLS = tl.constexpr(codebook_cells.CELLS)
CELL_SCALE = tl.constexpr(codebook_cells.CELL_SCALE)
_ONE_BITS = tl.constexpr(0x3F800000)
# Even, and beside it an f32 has a spacing of 2^-15.
_SNAPPER = tl.constexpr(1.5 * 2**8)


@triton.jit
def _prescaled_reciprocal(x: tl.tensor, amax: tl.tensor) -> tl.tuple:
    """arithmetic.reciprocal: x and 1/amax."""
    if x.dtype == tl.float16:  # No f16 is above the ceiling.
        return floats.upcast(x), floats.divide(1.0, amax)
    else:
        prescale = tl.where(amax > RECIPROCAL_CEILING, RECIPROCAL_PRESCALE, 1.0)
        return floats.upcast(x) * prescale[:, None], floats.divide(1.0, amax * prescale)


@triton.jit
def _cell_tables(FORMAT: tl.constexpr, PTX: tl.constexpr) -> tl.tuple:
    """Each cell's threshold and how many lie in the cells below, and two codes for each count:
    without and with the sign.
    """
    tl.static_assert(CELLS == lookups.SMALL_ENTRIES)
    entry = lookups.small_entries(PTX)
    counts = entry * 0
    # No value is above the threshold of a cell that has none.
    thresholds, codes = counts.to(tl.float32) + 2.0, counts + FORMAT.codes[0]
    for i in tl.static_range(len(FORMAT.thresholds)):
        thresholds = tl.where(entry == FORMAT.threshold_cells[i], FORMAT.thresholds[i], thresholds)
        counts = tl.where(entry > FORMAT.threshold_cells[i], i + 1, counts)
        if FORMAT.reordered or FORMAT.sign_code != 0:
            codes = tl.where(entry >= 2 * (i + 1), FORMAT.codes[i + 1], codes)
    return thresholds, counts, codes + (entry & 1) * FORMAT.sign_code


@triton.jit
def codebook(x: tl.tensor, amax: tl.tensor, FORMAT: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    """Counts the thresholds below a value by the cells of `samebits.formats.codebook`."""
    scaled, reciprocal = _prescaled_reciprocal(x, amax)
    normalized = scaled * reciprocal[:, None]
    if FORMAT.sign_code != 0:
        normalized = tl.abs(normalized)
    # A lookup ignores the high bits, which are the rounder's or those of a NaN.
    cell = floats.bits_of(normalized * CELL_SCALE + (floats.ROUNDER + CELLS // 2))
    thresholds, counts, codes = _cell_tables(FORMAT, PTX)
    # The sign of a difference, which takes half the instructions of a comparison.
    margin = lookups.small(thresholds, cell, PTX) - normalized
    above = (margin.to(tl.uint32, bitcast=True) >> 31).to(tl.int32)
    code = lookups.small(counts, cell, PTX) + above
    if FORMAT.sign_code != 0:
        # From the input, since the product may have underflowed.
        code = lookups.small(codes, 2 * code + floats.is_below_zero(floats.upcast(x)), PTX)
    elif FORMAT.reordered:
        code = lookups.small(codes, 2 * code, PTX)
    return code


@triton.jit
def nearest(
    x: tl.tensor, amax: tl.tensor, ranks: tl.tensor, FORMAT: tl.constexpr, PTX: tl.constexpr
) -> tl.tensor:
    """Looks codes up in `codebook.ranks`. The few entries that ordinary data needs stay in L1."""
    scaled, reciprocal = _prescaled_reciprocal(x, amax)
    bits = floats.bits_of(scaled * reciprocal[:, None]) & floats.MAGNITUDE
    # The second bound only catches a block that is not finite.
    bits = tl.minimum(tl.maximum(bits, FORMAT.first_rank << FORMAT.rank_shift), _ONE_BITS)
    entry = lookups.large(ranks - FORMAT.first_rank, bits >> FORMAT.rank_shift, PTX)
    steps = (entry + bits) >> FORMAT.rank_shift
    return tl.where(scaled < 0.0, tl.maximum(FORMAT.zero_code - steps, 0), FORMAT.zero_code + steps)


@triton.jit
def minifloat_scale(amax: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    if FORMAT.ue8m0_scales:
        exponent = (floats.bits_of(amax) + FORMAT.scale_carry) & floats.EXPONENT
        scale = floats.from_bits(exponent - (FORMAT.largest_level_log2 << 23))
    else:
        scale = floats.divide(amax, FORMAT.largest_level)
    return tl.where(amax < BLOCK_FLOOR, FORMAT.zero_block_scale, scale)


@triton.jit
def _round_magnitude(magnitude: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """A float 2^DROPPED times as large has the level's last bit as its own, so adding one rounds,
    and leaves the count of such bits at the low end.
    """
    DROPPED: tl.constexpr = 23 - FORMAT.mantissa_bits
    magnitude = tl.minimum(magnitude, FORMAT.largest_level)
    lowest = floats.bits_of(tl.full((1, 1), FORMAT.smallest_normal_level, tl.float32))
    exponent = tl.maximum(floats.bits_of(magnitude) & floats.EXPONENT, lowest)
    rounded = floats.bits_of(magnitude + floats.from_bits(exponent + (DROPPED << 23)))
    return (rounded + ((exponent - lowest) >> DROPPED)) & (FORMAT.sign_code - 1)


@triton.jit
def _minifloat_codes(x: tl.tensor, scaled: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    sign = tl.where(floats.bits_of(x) < 0, FORMAT.sign_code, 0)
    return _round_magnitude(tl.abs(scaled), FORMAT) | sign


@triton.jit
def minifloat(x: tl.tensor, scale: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """quantize.minifloat."""
    x = floats.upcast(x)
    if FORMAT.ue8m0_scales:
        scaled = x * floats.from_bits(-floats.bits_of(scale) + 2 * _ONE_BITS)
    else:
        scaled = floats.divide(x, scale)
    return _minifloat_codes(x, scaled, FORMAT)


@triton.jit
def row_scale(amax: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """The G of quantize.scaled_minifloat, from the amax of the tensor."""
    scale = floats.divide(amax, FORMAT.largest_level * LARGEST_E4M3_SCALE)
    return floats.nan_unless(floats.is_finite(amax), tl.where(amax < BLOCK_FLOOR, 0.0, scale))


@triton.jit
def scale_under(outer: tl.tensor, amax: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """A block's scale under the row scale `outer`, before it is rounded to E4M3."""
    scale = floats.divide(floats.divide(amax, FORMAT.largest_level), outer)
    return tl.minimum(tl.maximum(scale, LEAST_E4M3_SCALE), LARGEST_E4M3_SCALE)


@triton.jit
def scaled_minifloat(
    x: tl.tensor, outer: tl.tensor, scale: tl.tensor, FORMAT: tl.constexpr
) -> tl.tensor:
    """quantize.scaled_minifloat, from the rounded scale."""
    x = floats.upcast(x)
    multiplier = floats.divide(floats.divide(1.0, outer), scale)
    return _minifloat_codes(x, x * multiplier[:, None], FORMAT)


@triton.jit
def lowest_of(values: tl.tensor) -> tl.tensor:
    """Each row's first lowest value. `tl.min` may prefer -0 to an earlier +0."""
    if values.shape[1] == 1:
        return tl.reshape(values, (values.shape[0],))
    else:
        first, second = tl.split(tl.reshape(values, (values.shape[0], values.shape[1] // 2, 2)))
        return lowest_of(tl.where(second < first, second, first))


@triton.jit
def truncated(x: tl.tensor, step: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """The codes of quantize.peak and, for an x less its minimum, of quantize.min_max."""
    shifted = floats.upcast(x) * floats.divide(1.0, step)[:, None] + (FORMAT.offset + 0.5)
    return tl.minimum(shifted, 1.0 * FORMAT.largest_code).to(tl.int32)


@triton.jit
def symmetric_scale(amax: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """The scale of any block, zero blocks included, before it is rounded to its field."""
    if FORMAT.stores_amax:
        scale = amax
    else:
        scale = floats.divide(amax, FORMAT.limit)
    return tl.where(amax < BLOCK_FLOOR, FORMAT.zero_block_scale, scale)


@triton.jit
def symmetric(x: tl.tensor, amax: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """Needs no clamp: three roundings cannot carry |x| <= amax as far as limit + 1/2."""
    if FORMAT.multiplier == "limit_over_amax":
        scaled = floats.upcast(x) * floats.divide(FORMAT.limit, amax)[:, None]
    elif FORMAT.multiplier == "inverse_step":
        scaled = floats.upcast(x) * floats.divide(1.0, floats.divide(amax, FORMAT.limit))[:, None]
    else:
        scaled, reciprocal = _prescaled_reciprocal(x, amax)
        scaled = scaled * (reciprocal * FORMAT.limit)[:, None]
    if FORMAT.ties_away:
        # Setting the last bit moves a tie outward, and carries no other value across one.
        scaled = floats.from_bits(floats.bits_of(scaled) | 1)
    return floats.nearest_integer(scaled)


@triton.jit
def _nearest_quotient(x: tl.tensor, scale: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """rne(x / scale), for quotients below 2^5.

    Where both have at most 11 significant bits, a quotient is a tie or at least 2^-13 from one.
    The product with the reciprocal is within 2^-18 of it. Rounded to a multiple of 2^-15, it is
    the same tie, or on the same side, and no element needs a division.
    """
    if x.dtype.primitive_bitwidth == 16 and FORMAT.scale.dtype.primitive_bitwidth == 16:
        snapped = floats.upcast(x) * floats.divide(1.0, scale)[:, None] + _SNAPPER
        return floats.bits_of(snapped + (floats.ROUNDER - _SNAPPER)) - floats.ROUNDER_BITS
    else:
        return floats.nearest_integer(floats.divide(floats.upcast(x), scale[:, None]))


@triton.jit
def range_codes(
    x: tl.tensor, low: tl.tensor, scale: tl.tensor, finite: tl.tensor, FORMAT: tl.constexpr
) -> tl.tuple:
    """The codes and the zero point, from the rounded scale, of any block."""
    # A block that is zero or not finite has only one code, to which the clamp holds it.
    ordinary, only = finite & (scale != 0.0), tl.where(finite, FORMAT.zero_block_code, 0)
    least, most = tl.where(ordinary, 0, only), tl.where(ordinary, FORMAT.largest_code, only)
    if FORMAT.symmetric_range:
        zero_point = only
    else:
        zero_point = floats.nearest_integer(floats.divide(tl.abs(low), scale))
        zero_point = tl.minimum(tl.maximum(zero_point, least), most)
    code = _nearest_quotient(x, scale, FORMAT) + zero_point[:, None]
    return tl.minimum(tl.maximum(code, least[:, None]), most[:, None]), zero_point
