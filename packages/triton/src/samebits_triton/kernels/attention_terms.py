"""The arithmetic of attention: the terms of one tile of keys, and how tiles are added.

A row is one head of one query. A tile in which a row sees no key has m = -inf, and adding it
changes nothing. A row that sees no key at all is left with 0 * (sum_unit / 0), which is NaN.
"""

import triton
import triton.language as tl

from samebits import spec
from samebits.arrays import dtypes
from samebits_triton.kernels import elementary, floats, paged_cache
from samebits_triton.kernels.elementary import INFINITY

_CONSTANTS = spec.load().constants("paged_attention")
TILE_KEYS = tl.constexpr(_CONSTANTS.tile_keys)
LEAST_POWER = tl.constexpr(float(_CONSTANTS.least_power))
LEAST_DECAY = tl.constexpr(float(_CONSTANTS.least_decay))
TERM_FLOOR = tl.constexpr(_CONSTANTS.term_floor)
POLYNOMIAL = tl.constexpr(
    (_CONSTANTS.polynomial_0, _CONSTANTS.polynomial_1, _CONSTANTS.polynomial_2, 1.0)
)
SUM_UNIT = tl.constexpr(float(_CONSTANTS.sum_unit))
WEIGHT_UNIT = tl.constexpr(float(_CONSTANTS.weight_unit))
WEIGHT_UNIT_BITS = tl.constexpr(dtypes.f32_bits(_CONSTANTS.weight_unit))
ONE_BITS = tl.constexpr(dtypes.f32_bits(1.0))
# Beside this, an f32 has the spacing 1 / sum_unit, so one addition gives rne(p * sum_unit).
SUM_ROUNDER = tl.constexpr(floats.ROUNDER.value / _CONSTANTS.sum_unit)
# What a tile's rounders add to its l, as an int32 that has wrapped.
_ROUNDERS = _CONSTANTS.tile_keys * dtypes.f32_bits(SUM_ROUNDER.value)
SUM_OF_ROUNDERS = tl.constexpr((_ROUNDERS + 2**31) % 2**32 - 2**31)


@triton.jit
def scores(
    qh: tl.tensor, ql: tl.tensor, dq: tl.tensor, kh: tl.tensor, kl: tl.tensor, dk: tl.tensor
) -> tl.tensor:
    """attention.score. The three products take one accumulator."""
    cross = tl.dot(ql, kh, tl.dot(qh, kl, out_dtype=tl.int32), out_dtype=tl.int32)
    dots = tl.dot(qh, kh, cross >> 8, out_dtype=tl.int32)
    return (dots.to(tl.float32) * dk[None, :]) * dq[:, None]


@triton.jit
def _visible(first: tl.tensor, lowest: tl.tensor, highest: tl.tensor) -> tl.tensor:
    key = tl.arange(0, TILE_KEYS)[None, :]
    return (key >= (lowest - first)[:, None]) & (key <= (highest - first)[:, None])


@triton.jit
def of_tile(
    s: tl.tensor,
    values: tl.tensor,
    dv: tl.tensor,
    first: tl.tensor,
    lowest: tl.tensor,
    highest: tl.tensor,
    is_edge: tl.tensor,
) -> tl.tuple:
    """attention.tile: m, f32(l), top and f32(pv). `top` is NaN if a visible dv is.

    The tile starts at position `first`, and each row sees from `lowest` to `highest`. Unless
    `is_edge`, that is all of the tile.
    """
    if is_edge:
        s = tl.where(_visible(first, lowest, highest), s, -INFINITY)
    m = tl.ceil(tl.max(s, 1))
    # An unseen key gets the least power, which adds 0 to l but must still be kept out of u.
    p = elementary.exp2(tl.maximum(s - m[:, None], LEAST_POWER), POLYNOMIAL)
    p_sum = tl.sum(floats.bits_of(p + SUM_ROUNDER), 1) - SUM_OF_ROUNDERS
    u = p * dv[None, :]
    if is_edge:
        u = tl.where(_visible(first, lowest, highest), u, 0.0)

    # As unsigned integers, a NaN of either sign is above every u.
    top = tl.max(u.to(tl.uint32, bitcast=True), 1).to(tl.int32, bitcast=True) & floats.EXPONENT
    # Powers of two divide by their exponents.
    scale = floats.from_bits(tl.where(top == 0, 0, -top + WEIGHT_UNIT_BITS + ONE_BITS))
    high, low = paged_cache.split_bytes(floats.bits_of(u * scale[:, None] + floats.ROUNDER))
    pv = (tl.dot(low, values, out_dtype=tl.int32) + 128) >> 8
    pv = tl.dot(high, values, pv, out_dtype=tl.int32)
    top = floats.nan_unless(top != floats.EXPONENT, floats.from_bits(top))
    return m, p_sum.to(tl.float32), top, pv.to(tl.float32)


@triton.jit
def _decay(power: tl.tensor) -> tl.tensor:
    """Two to a whole power. That of -inf - -inf is 0 too."""
    exponent = floats.bits_of(power + floats.ROUNDER) << 23
    return floats.from_bits(tl.where(power >= LEAST_DECAY, exponent + ONE_BITS, 0))


@triton.jit
def no_tiles(ROWS: tl.constexpr, ELEMS: tl.constexpr) -> tl.tuple:
    """The M, L and O that attention.order starts from."""
    largest = tl.full((ROWS,), -INFINITY, tl.float32)
    return largest, tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, ELEMS), tl.float32)


@triton.jit
def add(
    largest: tl.tensor,
    weight: tl.tensor,
    total: tl.tensor,
    m: tl.tensor,
    p_sum: tl.tensor,
    top: tl.tensor,
    pv: tl.tensor,
) -> tl.tuple:
    """attention.order: M, L and O after one more tile."""
    new = tl.maximum(largest, m)
    a, b = _decay(largest - new), _decay(m - new)
    factor = elementary.floored(top * (256 / WEIGHT_UNIT) * b, TERM_FLOOR)
    return new, weight * a + p_sum * b, total * a[:, None] + pv * factor[:, None]


@triton.jit
def result(weight: tl.tensor, total: tl.tensor, in_sequence: tl.tensor) -> tl.tensor:
    y = elementary.floored(total, TERM_FLOOR) * floats.divide(SUM_UNIT, weight)[:, None]
    return tl.where(in_sequence, y, 0.0)
