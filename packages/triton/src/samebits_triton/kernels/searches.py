"""The K-quants' searches (quantize.peak_search, quantize.range_search), on a row per sub-block.

Every product and sum here is a step of the spec, in the spec's order.
"""

import triton
import triton.language as tl

from samebits import spec
from samebits_triton.kernels import floats

_ARITHMETIC = spec.load().arithmetic
FLOOR = tl.constexpr(_ARITHMETIC.search_floor)
PRODUCT_FLOOR = tl.constexpr(_ARITHMETIC.search_product_floor)
CEILING = tl.constexpr(_ARITHMETIC.search_ceiling)
TENTH = tl.constexpr(spec.TENTH)


@triton.jit
def floored(value: tl.tensor, BELOW: tl.constexpr) -> tl.tensor:
    return tl.where(tl.abs(value) < BELOW, 0.0, value)


@triton.jit
def _f(value: tl.tensor) -> tl.tensor:
    """The F() of quantize.search_floors."""
    return tl.where(tl.abs(value) < PRODUCT_FLOOR, 0.0, value)


@triton.jit
def rounded(value: tl.tensor, LOWEST: tl.constexpr, HIGHEST: tl.constexpr) -> tl.tensor:
    """The round() of quantize.search, as a float."""
    clamped = tl.minimum(tl.maximum(value, 1.0 * LOWEST), 1.0 * HIGHEST)
    return (clamped + floats.ROUNDER) - floats.ROUNDER


@triton.jit
def peak_of(values: tl.tensor) -> tl.tensor:
    """Each row's first value of the largest magnitude."""
    if values.shape[1] == 1:
        return tl.reshape(values, (values.shape[0],))
    else:
        # Neighbours meet in pairs, where a reduction could swap them.
        first, second = tl.split(tl.reshape(values, (values.shape[0], values.shape[1] // 2, 2)))
        return peak_of(tl.where(tl.abs(second) > tl.abs(first), second, first))


@triton.jit
def add_in_order(total: tl.tensor, values: tl.tensor) -> tl.tensor:
    """`tl.sum` adds in a tree. Halving the rows down to single columns only renames registers."""
    ROWS: tl.constexpr = values.shape[0]
    if values.shape[1] == 1:
        return total + tl.reshape(values, (ROWS,))
    else:
        halves = tl.reshape(values, (ROWS, 2, values.shape[1] // 2))
        first, second = tl.split(tl.permute(halves, (0, 2, 1)))
        return add_in_order(add_in_order(total, first), second)


@triton.jit
def _sum(values: tl.tensor, SCANS_IN_ORDER: tl.constexpr) -> tl.tensor:
    """The interpreter's running sum is in order too, and takes it a hundredth of the steps."""
    if SCANS_IN_ORDER:
        last = tl.full((values.shape[0], 1), values.shape[1] - 1, tl.int32)
        return tl.reshape(tl.gather(tl.cumsum(values, 1), last, 1), (values.shape[0],))
    else:
        return add_in_order(tl.zeros((values.shape[0],), tl.float32), values)


@triton.jit
def levels(x: tl.tensor, inverse: tl.tensor, origin: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    scaled = inverse[:, None] * (x - origin[:, None])
    return rounded(scaled, -FORMAT.offset, FORMAT.largest_code - FORMAT.offset)


@triton.jit
def peak_search(
    x: tl.tensor, peak: tl.tensor, FORMAT: tl.constexpr, SCANS_IN_ORDER: tl.constexpr
) -> tl.tuple:
    """The best trial's scale and inverse. Both are 0 where the peak is."""
    BELOW: tl.constexpr = FORMAT.trials_below
    zero, w = tl.zeros_like(peak), x * x
    scale, best_inverse, best = zero, zero, zero
    for turn in range(BELOW + FORMAT.trials_above + 1):
        turns = tl.zeros(peak.shape, tl.int32) + turn
        tenth = tl.where(turns == 0, 0, turns - BELOW - (turns <= BELOW).to(tl.int32))
        inverse = floats.divide((tenth.to(tl.float32) * TENTH + FORMAT.offset) * -1.0, peak)
        q = levels(x, inverse, zero, FORMAT)
        a, b = _sum(w * x * q, SCANS_IN_ORDER), _sum(w * q * q, SCANS_IN_ORDER)
        better = ((tenth == 0) | (_f(a * a) > _f(best * b))) & (peak != 0.0)
        scale = tl.where(better, floats.divide(a, b), scale)
        best_inverse = tl.where(better, inverse, best_inverse)
        best = tl.where(better, scale * a, best)
    return scale, best_inverse


@triton.jit
def _error(
    x: tl.tensor, w: tl.tensor, q: tl.tensor, fit: tl.tuple, SCANS_IN_ORDER: tl.constexpr
) -> tl.tensor:
    scale, low = fit
    e = floored(scale[:, None] * q + low[:, None] - x, FLOOR)
    return _sum(w * (e * e), SCANS_IN_ORDER)


@triton.jit
def range_search(x: tl.tensor, FORMAT: tl.constexpr, SCANS_IN_ORDER: tl.constexpr) -> tl.tuple:
    """The best trial's scale and low, and the inverse and origin that gave its codes."""
    TOP: tl.constexpr = FORMAT.largest_code
    w = tl.sqrt_rn(floats.divide(_sum(x * x, SCANS_IN_ORDER), x.shape[1]))[:, None] + tl.abs(x)
    sum_w, sum_x = _sum(w, SCANS_IN_ORDER), _sum(w * x, SCANS_IN_ORDER)
    low, high = tl.minimum(tl.min(x, 1), 0.0), tl.max(x, 1)
    has_range = high - low >= FLOOR
    best_inverse, origin = tl.where(has_range, floats.divide(TOP, high - low), 0.0), low
    scale = tl.where(has_range, floats.divide(1.0, best_inverse), 0.0)
    best = _error(x, w, levels(x, best_inverse, origin, FORMAT), (scale, low), SCANS_IN_ORDER)
    for turn in range(FORMAT.trials_below + FORMAT.trials_above + 1):
        numerator = (tl.cast(turn, tl.float32) * TENTH + FORMAT.first_trial) + TOP
        inverse = floats.divide(numerator, high - low)
        q = levels(x, inverse, low, FORMAT)
        wq = w * q
        sum_q, sum_qq = _sum(wq, SCANS_IN_ORDER), _sum(wq * q, SCANS_IN_ORDER)
        sum_qx = _sum(wq * x, SCANS_IN_ORDER)
        determinant = sum_w * sum_qq - sum_q * sum_q
        new_scale = _f(floats.divide(_f(_f(sum_w * sum_qx) - _f(sum_x * sum_q)), determinant))
        new_low = _f(floats.divide(_f(_f(sum_qq * sum_x) - _f(sum_q * sum_qx)), determinant))
        new_scale = tl.where(new_low > 0.0, _f(floats.divide(sum_qx, sum_qq)), new_scale)
        new_low = tl.minimum(new_low, 0.0)
        error = _error(x, w, q, (new_scale, new_low), SCANS_IN_ORDER)
        better = (tl.abs(high - low) >= FLOOR) & (determinant > 0.0) & (error < best)
        best_inverse, origin = (
            tl.where(better, inverse, best_inverse),
            tl.where(better, low, origin),
        )
        scale, low = tl.where(better, new_scale, scale), tl.where(better, new_low, low)
        best = tl.where(better, error, best)
    return scale, low, best_inverse, origin
