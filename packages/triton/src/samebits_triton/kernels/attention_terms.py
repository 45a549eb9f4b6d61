"""The arithmetic of attention: the terms of one tile of keys, and how tiles are added.

A row is one head of one query. A tile in which a row sees no key has m = -inf, and adding it
changes nothing. A row that sees no key at all is left with 0 * (sum_unit / 0), which is NaN.
"""

import triton
import triton.language as tl

from samebits import spec
from samebits.arrays import dtypes
from samebits_triton.kernels import elementary, floats, paged_cache, words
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
# With fewer rows, warps share a row, whose weights then pass through shared memory in any order.
WARPGROUP_ROWS = tl.constexpr(64)
# A run is this many consecutive keys, which lie in one page, since no page is smaller.
RUN = tl.constexpr(16)
ONE_BITS = tl.constexpr(dtypes.f32_bits(1.0))
# Beside this, an f32 has the spacing 1 / sum_unit, so one addition gives rne(p * sum_unit).
SUM_ROUNDER = tl.constexpr(floats.ROUNDER.value / _CONSTANTS.sum_unit)
# What a tile's rounders add to its l, as an int32 that has wrapped.
_ROUNDERS = _CONSTANTS.tile_keys * dtypes.f32_bits(SUM_ROUNDER.value)
SUM_OF_ROUNDERS = tl.constexpr((_ROUNDERS + 2**31) % 2**32 - 2**31)


@triton.jit
def key_shifts(ROWS: tl.constexpr) -> tl.tensor:
    """For each column of the scores, its key less its index. Both lie in the same run.

    A tensor core leaves a thread 2 columns of every 8, and wants 4 of every 16 from it. In this
    order, the weights of the values need not change threads.
    """
    column = tl.arange(0, TILE_KEYS)
    return 0 if ROWS < WARPGROUP_ROWS else (column & 6) - 3 * ((column & 8) >> 2)


@triton.jit
def _weight_bytes(weights: tl.tensor, PTX: tl.constexpr) -> tl.tuple:
    """`split_bytes`, with the keys back in their order. NVIDIA's prmt takes four at a time."""
    ROWS: tl.constexpr = weights.shape[0]
    if ROWS >= WARPGROUP_ROWS:
        weights = tl.reshape(weights, (ROWS, TILE_KEYS // RUN, 2, 4, 2))
        weights = tl.permute(weights, (0, 1, 3, 2, 4))
    if ROWS >= WARPGROUP_ROWS and PTX:
        even, odd = tl.split(floats.bits_of(weights))
        a, c = tl.split(even)
        b, d = tl.split(odd)
        first, second = words.prmt(a, b, 0x5140, PTX), words.prmt(c, d, 0x5140, PTX)
        high = words.bytes_of(words.prmt(first, second, 0x7632, PTX))
        low = words.bytes_of(words.prmt(first, second, 0x5410, PTX) ^ words.SIGNS)
        return words.operand(high, ROWS, PTX), words.operand(low, ROWS, PTX)
    else:
        return paged_cache.split_bytes(tl.reshape(weights, (ROWS, TILE_KEYS)))


@triton.jit
def dots(qh: tl.tensor, ql: tl.tensor, kh: tl.tensor, kl: tl.tensor) -> tl.tensor:
    """The integers of attention.score. The three products take one accumulator."""
    cross = tl.dot(qh, kl, tl.dot(ql, kh, out_dtype=tl.int32), out_dtype=tl.int32)
    return tl.dot(qh, kh, cross >> 8, out_dtype=tl.int32)


@triton.jit
def _visible(lowest: tl.tensor, highest: tl.tensor, NUDGE: tl.constexpr) -> tl.tensor:
    """The mask of the keys that each row sees, found in floats, which compare faster.

    A NUDGE below 0.5 changes no answer, but stops the compiler from keeping one call's mask for the
    next, which is slower.
    """
    key = (tl.arange(0, TILE_KEYS) + key_shifts(lowest.numel))[None, :]
    middle = (lowest + highest).to(tl.float32) * 0.5 + NUDGE
    reach = (highest - lowest + 1).to(tl.float32) * 0.5
    return tl.abs(key.to(tl.float32) - middle[:, None]) < reach[:, None]


@triton.jit
def softmax(
    s: tl.tensor, dv: tl.tensor, lowest: tl.tensor, highest: tl.tensor, PTX: tl.constexpr
) -> tl.tuple:
    """attention.tile: m, f32(l), top, and the weights for `weigh`. `top` is NaN if a visible dv is.

    Each row sees the tile's keys from `lowest` to `highest`, or all of them if those are None.
    """
    if lowest is not None:
        s = tl.where(_visible(lowest, highest, 0.0), s, -INFINITY)
    m = tl.ceil(tl.max(s, 1))
    # An unseen key gets the least power, which adds 0 to l but must still be kept out of u.
    p = elementary.exp2(tl.maximum(s - m[:, None], LEAST_POWER), POLYNOMIAL, PTX)
    u = p * dv[None, :]
    if lowest is not None:
        u = tl.where(_visible(lowest, highest, 0.25), u, 0.0)
    p_sum = tl.sum(floats.bits_of(p + SUM_ROUNDER), 1) - SUM_OF_ROUNDERS

    # As unsigned integers, a NaN of either sign is above every u.
    top = tl.max(u.to(tl.uint32, bitcast=True), 1).to(tl.int32, bitcast=True) & floats.EXPONENT
    # Powers of two divide by their exponents.
    scale = floats.from_bits(tl.where(top == 0, 0, -top + WEIGHT_UNIT_BITS + ONE_BITS))
    weights = floats.add_exact_product(paged_cache.SPLIT_ROUNDER, u, scale[:, None], PTX)
    top = floats.nan_unless(top != floats.EXPONENT, floats.from_bits(top))
    return m, p_sum.to(tl.float32), top, weights


@triton.jit
def weigh(weights: tl.tensor, values: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """ROUNDER + f32(pv). A pv is below 2^21, so one addition to its bits converts it."""
    high, low = _weight_bytes(weights, PTX)
    pv = ((tl.dot(low, values, out_dtype=tl.int32) + 128) >> 8) + floats.ROUNDER_BITS
    return floats.from_bits(tl.dot(high, values, pv, out_dtype=tl.int32))


@triton.jit
def _decay(power: tl.tensor) -> tl.tensor:
    """Two to a whole power, or 0 for one below LEAST_DECAY or NaN, as -inf - -inf is."""
    exponent = floats.bits_of(power + floats.ROUNDER) << 23
    return floats.from_bits(tl.where(power >= LEAST_DECAY, exponent + ONE_BITS, 0))


@triton.jit
def factors(before: tl.tensor, after: tl.tensor, m: tl.tensor, top: tl.tensor) -> tl.tuple:
    """A tile's a, b and the factor of its pv, from M and M'. Each is a power of two, 0 or NaN."""
    b = _decay(m - after)
    return _decay(before - after), b, elementary.floored(top * (256 / WEIGHT_UNIT) * b, TERM_FLOOR)


@triton.jit
def accumulate(total: tl.tensor, a: tl.tensor, term: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """total * a + term, which may be fused, since a is a power of two or 0.

    Only a subnormal product is inexact. It is lost beside a term, and rounds once without one.
    """
    return floats.add_exact_product(term, total, a, PTX)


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
    PTX: tl.constexpr,
) -> tl.tuple:
    """attention.order: M, L and O after one more tile, whose `pv` is that of `weigh`."""
    new = tl.maximum(largest, m)
    a, b, factor = factors(largest, new, m, top)
    term = floats.add_exact_product((factor * -floats.ROUNDER)[:, None], pv, factor[:, None], PTX)
    return new, accumulate(weight, a, p_sum * b, PTX), accumulate(total, a[:, None], term, PTX)


@triton.jit
def result(weight: tl.tensor, total: tl.tensor, in_sequence: tl.tensor) -> tl.tensor:
    """A row that is in no sequence has had no tiles, and gives +0."""
    scale = tl.where(in_sequence, floats.divide(SUM_UNIT, weight), 0.0)
    return elementary.floored(total, TERM_FLOOR) * scale[:, None]
